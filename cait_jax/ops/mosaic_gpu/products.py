"""The three kinds of matrix product in a sweep."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from cait_jax.ops.mosaic_gpu import tiles
from cait_jax.ops.mosaic_gpu.block import Block, Sum, using
from cait_jax.ops.mosaic_gpu.memory import Buffer, Columns, Heads, Rows, matrices, pinned
from cait_jax.ops.mosaic_gpu.tiles import CHANNELS, ROWS, Index, PerHead, Ref, Stream, Tile

_MOST_COLUMNS = 128  # Over all the heads of `Dots` that are in registers at once.
_STREAMED_HEADS = 4  # In each group of a `Stream`.


class Dots(Columns):
    """Per head, the dot product of each row's token with each column's: q·k, for instance."""

    def __init__(self, block: Block, rows: Rows, columns: Heads) -> None:
        fits = columns.size * block.columns <= _MOST_COLUMNS
        groups = 1 if fits else columns.size // _STREAMED_HEADS
        super().__init__(block, columns, of=block.warpgroup, groups=groups)
        self.rows = rows

    def __call__(self, step: Index) -> PerHead:
        assert self.groups == 1, "These heads do not fit in registers."
        return self._of_group(step, 0)

    def for_mixing(self, step: Index) -> PerHead | Stream:
        """All heads' tiles if they fit in registers, or else a stream of them."""
        if self.groups == 1:
            return self(step)

        def stream(add: Callable[..., PerHead], totals: PerHead) -> PerHead:
            def add_group(group: Index, totals: PerHead) -> PerHead:
                return add(totals, group * self.heads.size, self._of_group(step, group))

            # Were this unrolled, ptxas would overlap the groups until it spilled.
            return lax.fori_loop(0, self.groups, add_group, totals)

        return stream

    def _of_group(self, step: Index, group: Index) -> PerHead:
        heads = [group * self.heads.size + head for head in range(self.heads.size)]
        own = self.rows.per_head(pinned(0, step), heads)
        pairs = zip(own, self.acquire(step, group), strict=True)
        factors = [(rows, columns.transpose((1, 0))) for rows, columns in pairs]
        dots = tiles.add_products([tiles.full(self.tokens, 0) for _ in factors], factors)
        plgpu.commit_smem()
        self.release(step, group)
        return dots


class WeightedSum(Sum):
    """Per head, each row's sum of the columns' tokens, weighted by a tile: weights @ v, say.

    One warpgroup has registers for the sums of four heads. Two split the heads, and each posts
    to the other the weights of the heads that are not its own. Those are used a step late, so that
    the two can drift apart and one can mix heads while the other multiplies.
    """

    def __init__(
        self, block: Block, columns: Heads, result: Heads, first: Index, size: int
    ) -> None:
        """Takes `size` heads of `columns` and of `result`, from `first`."""
        self.block, self.size = block, size // block.warpgroups
        owners = [block.warpgroup, 1 - block.warpgroup][: block.warpgroups]
        # The heads whose weights `add` takes. This warpgroup's own come first.
        self.heads = [first + w * self.size + head for w in owners for head in range(self.size)]
        own = columns.part(self.heads[0], self.size)
        self.columns = [Columns(block, own, of=owner) for owner in owners]
        self.result = result.part(first, size)

    def scratch(self) -> Any:
        post = matrices(4, ROWS, self.size * self.block.columns), plgpu.Barrier(num_barriers=4)
        return [c.scratch() for c in self.columns], post if self.block.warpgroups > 1 else ()

    def start(self, refs: Any) -> None:
        column_refs, post = refs
        if post:
            self.boxes, self.posted = post
        for columns, its_refs in zip(self.columns, column_refs, strict=True):
            columns.start(its_refs)

    def zero(self) -> PerHead:
        return [tiles.full(CHANNELS, 0) for _ in range(self.size)]

    def add(self, total: PerHead, step: Index, term: PerHead) -> PerHead:
        own, others = term[: self.size], term[self.size :]
        if others:
            total = lax.cond(step > 0, lambda: self._collect(total, step - 1), lambda: total)
            box = self._box(1 - self.block.warpgroup, step)
            self.boxes[box] = jnp.concatenate(others, axis=1)
        total = tiles.add_products(
            total, list(zip(own, self.columns[0].acquire(step), strict=True))
        )
        plgpu.commit_smem()
        self.columns[0].release(step)
        if others:
            # This also says that the last step's post has been read, so that its box is free.
            plgpu.barrier_arrive(self.posted.at[box])
            pl.when(step > 0)(lambda: self.columns[1].release(step - 1))
        return total

    def finish(self, total: PerHead) -> PerHead:
        return self._collect(total, self.block.steps - 1) if self.block.warpgroups > 1 else total

    def store(self, total: PerHead) -> None:
        block = self.block
        # Addresses shared with an earlier sweep or store would take registers for all this sweep.
        slot, first_row = lax.optimization_barrier((block.warpgroup, block.tile * ROWS))
        own = self.result.part(slot * self.size, self.size)
        staging = Buffer(block, own, ROWS, slots=block.warpgroups)

        @using(staging)
        def _() -> None:
            for head, tile in zip(staging.per_head(slot), total, strict=True):
                head[...] = tile.astype(jnp.bfloat16)
            staging.store(slot, first_row)

    def _collect(self, total: PerHead, step: Index) -> PerHead:
        box, width = self._box(self.block.warpgroup, step), self.block.columns
        plgpu.barrier_wait(self.posted.at[box])
        weights = [self.boxes.at[box, :, pl.ds(i * width, width)] for i in range(self.size)]
        factors = zip(weights, self.columns[1].acquire(step), strict=True)
        return tiles.add_products(total, list(factors))

    def _box(self, recipient: Index, step: Index) -> Index:
        return 2 * recipient + (step & 1)


class Correlation(Sum):
    """For every pair of heads (i, j), the sum over all rows and columns of x[i] * y[j].

    That is the gradient of a mixing map. A running sum per pair would not fit in registers, so
    the heads' tiles are cut into strips and laid side by side in two square matrices. The sums
    are then the traces of the blocks of one product, xᵀ @ y.
    """

    def __init__(self, block: Block, result: Ref) -> None:
        """Neither `x` nor `y` has more heads than `result` has rows, which is at most 8."""
        self.block, self.result = block, result
        self.strip = self.strip_width(result.shape[0])

    @staticmethod
    def strip_width(heads: int) -> int:
        return 16 if heads <= 4 else 8

    def scratch(self) -> Any:
        rows = self.block.columns // self.strip * ROWS
        return matrices(self.block.warpgroups, 2, rows, ROWS, atom_width=ROWS)

    def start(self, refs: Any) -> None:
        self.x, self.y = (refs.at[self.block.warpgroup, side] for side in range(2))

    def zero(self) -> Tile:
        return tiles.full(ROWS, 0)

    def set_x(self, x: PerHead) -> None:
        """Is apart from `add`, which takes `y`, so that x need not stay in registers till then."""
        self._put(self.x, x)

    def add(self, total: Tile, step: Index, term: PerHead) -> Tile:
        self._put(self.y, term)
        plgpu.commit_smem()
        return tiles.add_products([total], [(self.x.transpose((1, 0)), self.y)])[0]

    def store(self, total: Tile) -> None:
        rows, columns = (tiles.indices(self.strip, axis) for axis in range(2))
        on_diagonal = (rows & (self.strip - 1)) == columns
        for j, blocks in enumerate(tiles.cut(total, self.strip)[: self.result.shape[0]]):
            self.result[j] = jnp.where(on_diagonal, blocks, 0.0).sum(axis=1)

    @classmethod
    def traces(cls, stored: Float[Array, "j rows"]) -> Float[Array, "padded_i j"]:
        """Outside the kernel, sums the diagonals that `store` wrote."""
        return stored.reshape(len(stored), -1, cls.strip_width(len(stored))).sum(axis=2).T

    def _put(self, side: Ref, heads: PerHead) -> None:
        blanks = [tiles.full(self.strip, 0, jnp.bfloat16)] * (ROWS // self.strip - len(heads))
        cuts = (tiles.cut(tile.astype(jnp.bfloat16), self.strip) for tile in heads)
        for i, strips in enumerate(zip(*cuts, strict=True)):
            side[pl.ds(i * ROWS, ROWS)] = jnp.concatenate([*strips, *blanks], axis=1)
