"""Stochastic depth that does not compute the branches it drops.

A compiled program needs a fixed number of survivors. So within each run of `GROUP` images, a
random choice of `GROUP * rate` is dropped, rounded up or down at random. Each image is still
dropped with exactly that rate, independently for each branch, and the draw does not depend on how
the batch is split over devices or micro-batches.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

GROUP = 32


def draw_survivors(
    key: PRNGKeyArray, rate: float, batch: int, depth: int
) -> Bool[Array, "batch depth 2"]:
    """For each image, whether each block's two branches are kept."""
    order_key, rounding_key = jax.random.split(key)
    groups = math.ceil(batch / GROUP)
    lots = jax.random.bits(order_key, (groups, GROUP, depth, 2))
    ranks = jnp.argsort(lots, axis=1)
    dropped = jnp.floor(GROUP * rate + jax.random.uniform(rounding_key, (groups, 1, depth, 2)))
    return (ranks >= dropped).reshape(-1, depth, 2)[:batch]


class Drop(NamedTuple):
    """What happens to a branch. Without `rows`, it is computed for every image."""

    scale: Float[Array, "*branches batch"]  # 0 or 1 / (1 - rate)
    rows: Int[Array, "*branches computed"] | None  # The images that it is computed for.
    places: Int[Array, "*branches batch"] | None  # Each image's place among those.


def plan_drops(survivors: Bool[Array, "batch depth 2"], rate: float) -> Drop:
    """From consecutive rows of `draw_survivors`; work is saved if they are whole groups."""
    batch, survivors = len(survivors), jnp.moveaxis(survivors, 0, -1)
    saved = 0 if batch % GROUP else batch // GROUP * math.floor(GROUP * rate)
    if not saved:
        return Drop(survivors / (1 - rate), None, None)
    order = jnp.argsort(~survivors, axis=-1)
    return Drop(survivors / (1 - rate), order[..., : batch - saved], jnp.argsort(order, axis=-1))


def select(
    x: Float[Array, "batch tokens width"], drop: Drop | None
) -> Float[Array, "computed tokens width"]:
    """The images that a branch has to be computed for."""
    return x if drop is None or drop.rows is None else _take(x, drop.rows, drop.places)


def spread(
    branch: Float[Array, "computed tokens width"], drop: Drop | None
) -> Float[Array, "batch tokens width"]:
    """A branch's term for every image, in float32: zero if dropped, and scaled up if not."""
    if drop is None:
        return branch.astype(jnp.float32)
    if drop.rows is not None:
        branch = _take(branch, drop.places, drop.rows)
    return drop.scale[:, None, None] * branch.astype(jnp.float32)


@jax.custom_vjp
def _take(x: Array, rows: Array, inverse: Array) -> Array:
    """`x[rows]`, zero where a row is out of range. The gradient is a gather too, not a scatter."""
    return jnp.asarray(x).at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


_take.defvjp(
    lambda x, rows, inverse: (_take(x, rows, inverse), (rows, inverse)),
    lambda saved, dy: (_take(dy, saved[1], saved[0]), None, None),
)
