"""Arrays in a warpgroup's registers, laid out as Hopper's matrix instruction leaves them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

ROWS = 64  # Fixed by the instruction.
FOLDED = 8  # The narrowest tile. Its columns are spread over threads; further ones are not.
CHANNELS = 48

Ref = Any
Index = int | Int[Array, ""]
Tile = Float[Array, "rows columns"]
PerHead = list[Tile]  # All are laid out alike, so mixing heads never leaves a thread.
# Tiles of more heads than fit in registers. Given `add` and some totals, it finds a group of heads
# at a time, replaces the totals by `add(totals, first_head, tiles)`, and returns the last of them.
Stream = Callable[[Callable[[PerHead, Index, PerHead], PerHead], PerHead], PerHead]


def full(columns: int, value: float, dtype: DTypeLike = jnp.float32) -> Tile:
    return plgpu.layout_cast(jnp.full((ROWS, columns), value, dtype), plgpu.Layout.WGMMA)


def full_vector(value: float) -> Float[Array, " rows"]:
    return plgpu.layout_cast(jnp.full(ROWS, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))


def indices(columns: int, axis: int) -> Int[Array, "rows columns"]:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, columns), axis, layout=plgpu.Layout.WGMMA)


def load_vector(ref: Ref, axis: int) -> Float[Array, " n"]:
    """Reads a vector that runs along `axis` of a tile."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def spread(vector: Float[Array, " n"], columns: int, axis: int) -> Tile:
    """Broadcasts a vector that runs along `axis` to a tile."""
    tile = lax.broadcast_in_dim(vector, (ROWS, columns), (axis,))
    return plgpu.layout_cast(tile, plgpu.Layout.WGMMA)


def cut(tile: Tile, width: int) -> list[Float[Array, "rows width"]]:
    return [tile[:, start : start + width] for start in range(0, tile.shape[1], width)]


def fold(tile: Tile, total: Float[Array, "rows folded"]) -> Float[Array, "rows folded"]:
    """Adds each row to `total`, as far as is possible without moving values between threads."""
    return sum(cut(tile, FOLDED), total)


def add_products(totals: list[Tile], factors: list[tuple[Tile | Ref, Ref]]) -> list[Tile]:
    """Adds a @ b to each total, for its pair of factors. All are queued before any is awaited."""

    def multiply(accumulators: list[Ref]) -> None:
        for accumulator, (a, b) in zip(accumulators, factors, strict=True):
            plgpu.wgmma(accumulator, a, b)

    return pl.run_state(multiply)([plgpu.ACC.init(total) for total in totals])
