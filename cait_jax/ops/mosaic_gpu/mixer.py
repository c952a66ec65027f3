"""What happens to tiles between the matrix products: mix, softmax, mix, and their gradients."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cait_jax.ops.mixing import HeadMixing
from cait_jax.ops.mosaic_gpu.block import Block
from cait_jax.ops.mosaic_gpu.tiles import CHANNELS, ROWS, Index, PerHead, Ref, Stream, Tile

_MAX_HEADS = 16
_WEIGHTS, _BIAS, _WEIGHTS_BACK, _LOGITS_BACK = range(4)


class Tables(NamedTuple):
    """The mixing maps as kernels read them: [to, from], padded, with constants folded in.

    The map from q·k to base-2 logits is applied in float32, because `exp` magnifies its error.
    The rest are applied in bfloat16, two values to an instruction.
    """

    logits: Float[Array, "1 to from"]
    rest: Float[Array, "4 to from"]

    @classmethod
    def of(cls, mixing: HeadMixing) -> "Tables":
        def stack(*maps: Array) -> Array:
            return jnp.stack([jnp.pad(x, [(0, _MAX_HEADS - n) for n in x.shape]) for x in maps])

        logits, weights = mixing.logits_kernel * CHANNELS**-0.5, mixing.weights_kernel
        rest = stack(weights.T, mixing.weights_bias[None], weights, logits)
        return cls(stack(logits.T * math.log2(math.e)), rest.astype(jnp.bfloat16))


class Mixer:
    """The tables in shared memory, and the formulas that use them."""

    def __init__(
        self, block: Block, in_global: Ref, heads: int, rows_are_keys: bool = False
    ) -> None:
        """`heads` counts those of the softmax."""
        self.block, self.in_global, self.heads = block, in_global, heads
        self.sums_padded_keys = not rows_are_keys and block.tokens % ROWS != 0

    def scratch(self) -> Any:
        tables = [plgpu.SMEM(table.shape, table.dtype) for table in self.in_global]
        return tables, plgpu.Barrier(num_arrivals=len(tables))

    def start(self, refs: Any) -> None:
        tables, self.arrived = refs
        self.tables = Tables(*tables)

        @pl.when(self.block.warpgroup == 0)
        def _() -> None:
            for source, table in zip(self.in_global, tables, strict=True):
                plgpu.copy_gmem_to_smem(source, table, self.arrived)

    def wait(self) -> None:
        plgpu.barrier_wait(self.arrived)

    def logits(self, dots: PerHead | Stream, offset: Callable[[int], Tile]) -> PerHead:
        table = self._readable(self.tables.logits)

        def add(totals: Iterable[Tile], first: Index, group: PerHead) -> PerHead:
            return [
                sum((table[0, head, first + i] * tile for i, tile in enumerate(group)), total)
                for head, total in enumerate(totals)
            ]

        offsets = map(offset, range(self.heads))
        return dots(add, list(offsets)) if callable(dots) else add(offsets, 0, dots)

    def probabilities(
        self,
        dots: PerHead | Stream,
        log_norm: Callable[[int], Tile],
        dtype: DTypeLike = jnp.bfloat16,
    ) -> PerHead:
        exponents = self.logits(dots, lambda head: -log_norm(head))
        tiles = [jnp.exp2(x).astype(dtype) for x in exponents]
        # A padded key and its value are zero, so its probability does no harm if it is finite.
        return [jnp.minimum(tile, 1) for tile in tiles] if self.sums_padded_keys else tiles

    def weights(self, probabilities: PerHead, heads: Sequence[Index]) -> PerHead:
        mixed, table = self._mix(_WEIGHTS, probabilities, heads), self._readable(self.tables.rest)
        # The bias comes last, or it would swallow small terms one by one.
        return [tile + table[_BIAS, 0, head] for tile, head in zip(mixed, heads, strict=True)]

    def d_probabilities(self, d_weights: PerHead) -> PerHead:
        return self._mix(_WEIGHTS_BACK, d_weights, range(self.heads))

    def d_logits(
        self, probabilities: PerHead, d_weights: PerHead, mean: Callable[[int], Tile]
    ) -> PerHead:
        """`mean` is that of `d_probabilities` over a query's keys, under `probabilities`."""
        pairs = zip(probabilities, self.d_probabilities(d_weights), strict=True)
        # Where the softmax is peaked the difference is small, and a rounded mean would lose it.
        return [p * (d_p - mean(head)).astype(p.dtype) for head, (p, d_p) in enumerate(pairs)]

    def d_dots(self, d_logits: PerHead, heads: Sequence[Index]) -> PerHead:
        return self._mix(_LOGITS_BACK, d_logits, heads)

    def _mix(self, which: int, tiles: PerHead, heads: Sequence[Index]) -> PerHead:
        table, tiles = self._readable(self.tables.rest), [x.astype(jnp.bfloat16) for x in tiles]
        terms = ((table[which, head, i] * tile for i, tile in enumerate(tiles)) for head in heads)
        return [functools.reduce(operator.add, its_terms) for its_terms in terms]

    def _readable(self, table: Ref) -> Ref:
        # In the interpreter, each scalar read from memory would be a call to the host.
        return table[...] if self.block.interpret else table
