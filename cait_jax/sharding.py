"""The device mesh, and how batches and parameters are laid over it."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cait_jax.errors import require

AXES = ("data", "fsdp")
_SMALLEST_SHARDED = 4096  # Values. Smaller arrays cost more to gather than to keep.

Tree = TypeVar("Tree")


def make_mesh(fsdp: int = 1) -> Mesh:
    """All devices, in process order, so that each host feeds one run of a batch's rows."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    require(
        len(devices) % fsdp == 0,
        f"mesh.fsdp ({fsdp}) must divide the number of devices ({len(devices)}).",
    )
    return Mesh(np.reshape(np.array(devices), (-1, fsdp)), AXES)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(AXES))


def fsdp_shardings(tree: Any, mesh: Mesh) -> Any:
    """The FSDP rule: split each large array along its longest axis that divides evenly."""

    def rule(leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        even = [axis for axis, size in enumerate(leaf.shape) if size % mesh.shape["fsdp"] == 0]
        if not even or mesh.shape["fsdp"] == 1 or math.prod(leaf.shape) < _SMALLEST_SHARDED:
            return replicated(mesh)
        longest = max(even, key=lambda axis: leaf.shape[axis])
        return NamedSharding(mesh, PartitionSpec(*[None] * longest, "fsdp"))

    return jax.tree.map(rule, tree)


def on_each_device(function: Callable[[Any, Any], Any], mesh: Mesh, *, rows_out: bool) -> Any:
    """Runs `function(whole, rows)` on each device, with all of `whole` and its own `rows`.

    Inside, nothing communicates unless it says so, and a fused kernel sees a plain local array.
    """
    whole, rows = replicated(mesh).spec, by_rows(mesh).spec
    out_specs = rows if rows_out else whole
    return jax.shard_map(
        function, mesh=mesh, in_specs=(whole, rows), out_specs=out_specs, check_vma=False
    )


def host_rows(batch_size: int, mesh: Mesh) -> slice:
    """The rows of a global batch that this process's devices hold."""
    mine = [i for i, d in enumerate(mesh.devices.flat) if d.process_index == jax.process_index()]
    per_device = batch_size // mesh.size
    return slice(mine[0] * per_device, (mine[-1] + 1) * per_device)


def to_global(rows: Tree, mesh: Mesh) -> Tree:
    """Puts this host's rows on its devices, as part of one global batch."""
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(by_rows(mesh), x), rows)


def to_devices(tree: Tree, shardings: Any) -> Tree:
    """Places arrays that every host holds whole; each device receives only its own part."""

    def place(leaf: Any, sharding: NamedSharding) -> jax.Array:
        return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(place, tree, shardings)


def to_host(tree: Tree, mesh: Mesh) -> Tree:
    """NumPy copies of whole arrays. All processes must call this together."""
    if jax.process_count() > 1:
        tree = jax.jit(_identity, out_shardings=replicated(mesh))(tree)
    return jax.tree.map(np.array, tree)


def _identity(tree: Tree) -> Tree:
    return tree
