"""Numbers with one value per head and query, which take a whole sweep to find."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from cait_jax.ops.mosaic_gpu import tiles
from cait_jax.ops.mosaic_gpu.block import Block, Sum
from cait_jax.ops.mosaic_gpu.tiles import FOLDED, ROWS, Index, PerHead, Ref, Tile

MASKED = -1e30  # The logit of padding. It is finite, as a warpgroup may meet nothing else.

Vector = Float[Array, " rows"]


def statistic_type(block: Block, batch: int, heads: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((batch, heads, block.tiles * ROWS), jnp.float32)


class RowStatistic:
    """A statistic of the block's own queries. It stays in shared memory, to spare registers."""

    def __init__(self, block: Block, in_global: Ref) -> None:
        self.block, self.heads = block, in_global.shape[1]
        self.in_global = in_global.at[block.image, :, pl.ds(block.tile * ROWS, ROWS)]

    def scratch(self) -> Any:
        warpgroups = self.block.warpgroups
        copies = plgpu.SMEM((warpgroups, self.heads, ROWS), jnp.float32)
        return copies, plgpu.Barrier(num_arrivals=warpgroups)

    def start(self, refs: Any) -> None:
        self.copies, self.met = refs
        self.own = self.copies.at[self.block.warpgroup]

    def load(self) -> None:
        self._write([tiles.load_vector(self.in_global.at[head], 0) for head in range(self.heads)])

    def combine(self, shares: list[Vector], merge: Callable[[Vector, Vector], Vector]) -> None:
        """Merges what each warpgroup found over its columns, and saves the result."""
        self._write(shares)
        copies = [self.copies.at[warpgroup] for warpgroup in range(self.block.warpgroups)]
        merged = [
            functools.reduce(merge, (tiles.load_vector(copy.at[head], 0) for copy in copies))
            for head in range(self.heads)
        ]
        self._meet()
        self._write(merged)
        plgpu.commit_smem()
        pl.when(self.block.warpgroup == 0)(
            lambda: plgpu.copy_smem_to_gmem(self.own, self.in_global)
        )

    def at(self, columns: int) -> Callable[[int], Tile]:
        """A tile of the statistic, given the head."""
        return lambda head: tiles.spread(tiles.load_vector(self.own.at[head], 0), columns, 0)

    def _write(self, vectors: list[Vector]) -> None:
        for head, vector in enumerate(vectors):
            self.own[head] = vector
        self._meet()

    def _meet(self) -> None:
        plgpu.barrier_arrive(self.met)
        plgpu.barrier_wait(self.met)


class ColumnStatistic:
    """A statistic of the queries that a warpgroup meets as columns, fetched a step ahead."""

    def __init__(self, block: Block, in_global: Ref) -> None:
        self.block, self.in_global = block, in_global

    def scratch(self) -> Any:
        slots = 2 * self.block.warpgroups
        shape = (slots, self.in_global.shape[1], self.block.columns)
        return plgpu.SMEM(shape, jnp.float32), plgpu.Barrier(num_barriers=slots)

    def start(self, refs: Any) -> None:
        self.ref, self.arrived = refs
        self._fetch(0)

    def at(self, step: Index) -> Callable[[int], Tile]:
        """A tile of the statistic, given the head. Each step ends with a `commit_smem`."""
        pl.when(step + 1 < self.block.steps)(lambda: self._fetch(step + 1))
        slot, columns = self._slot(step), self.block.columns
        plgpu.barrier_wait(self.arrived.at[slot])
        return lambda head: tiles.spread(tiles.load_vector(self.ref.at[slot, head], 1), columns, 1)

    def _fetch(self, step: Index) -> None:
        block, slot = self.block, self._slot(step)
        queries = pl.ds(block.first_column(step, block.warpgroup), block.columns)
        source = self.in_global.at[block.image, :, queries]
        plgpu.copy_gmem_to_smem(source, self.ref.at[slot], self.arrived.at[slot])

    def _slot(self, step: Index) -> Index:
        return 2 * self.block.warpgroup + (step & 1)


class RowSum(Sum):
    """Per head, the sum of each row."""

    def __init__(self, result: RowStatistic) -> None:
        self.result = result

    def zero(self) -> PerHead:
        return [tiles.full(FOLDED, 0)] * self.result.heads

    def add(self, total: PerHead, step: Index, term: PerHead) -> PerHead:
        return [tiles.fold(new, old) for new, old in zip(term, total, strict=True)]

    def store(self, total: PerHead) -> None:
        self.result.combine([tile.sum(axis=1) for tile in total], jnp.add)


class LogSumExp(Sum):
    """Per head, log2 of the sum of exp2 over each row, kept as a peak and a sum below it."""

    def __init__(self, result: RowStatistic) -> None:
        self.result = result

    def zero(self) -> list[tuple[Vector, Tile]]:
        return [(tiles.full_vector(MASKED), tiles.full(FOLDED, 0))] * self.result.heads

    def add(
        self, total: list[tuple[Vector, Tile]], step: Index, term: PerHead
    ) -> list[tuple[Vector, Tile]]:
        updated = []
        for (old_peak, old_sum), logits in zip(total, term, strict=True):
            peak = jnp.maximum(old_peak, logits.max(axis=1))
            decay = tiles.spread(jnp.exp2(old_peak - peak), FOLDED, 0)
            terms = jnp.exp2(logits - tiles.spread(peak, logits.shape[1], 0))
            updated.append((peak, tiles.fold(terms, old_sum * decay)))
        return updated

    def store(self, total: list[tuple[Vector, Tile]]) -> None:
        self.result.combine(
            [peak + jnp.log2(below.sum(axis=1)) for peak, below in total],
            lambda a, b: jnp.maximum(a, b) + jnp.log2(1 + jnp.exp2(-jnp.abs(a - b))),
        )
