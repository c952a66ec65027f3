"""How a number of heads is fitted into a thread block's registers and shared memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.experimental import pallas as pl

from cait_jax.ops.mixing import HeadMixing
from cait_jax.ops.mosaic_gpu.block import Block
from cait_jax.ops.mosaic_gpu.memory import Heads
from cait_jax.ops.mosaic_gpu.tiles import Index, Ref

MOST_HEADS = 8  # In a softmax or a `Correlation`, or in the sums of two warpgroups.
SPARE_HEADS = 4  # Value heads that the backward pass can hold beside more key heads than that.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The three counts of heads differ only where 16 heads are done in pieces."""

    block: Block
    key_heads: int
    softmax_heads: int
    value_heads: int

    @classmethod
    def of(cls, tokens: int, mixing: HeadMixing, interpret: Any) -> "Plan":
        key_heads, softmax_heads = mixing.logits_kernel.shape
        block = Block(tokens, warpgroups=1 if key_heads <= 4 else 2, interpret=interpret)
        return cls(block, key_heads, softmax_heads, len(mixing.weights_bias))

    @property
    def crowded(self) -> bool:
        return self.key_heads > MOST_HEADS

    @property
    def light(self) -> Block:
        """The block for a sweep that needs fewer registers than those of d_queries and d_keys."""
        return dataclasses.replace(self.block, columns=32) if self.key_heads <= 4 else self.block

    @property
    def correlating(self) -> Block:
        """The block for a sweep with a `Correlation` and no `WeightedSum`."""
        return dataclasses.replace(self.block, columns=8) if self.crowded else self.light

    @property
    def correlates_with_d_queries(self) -> bool:
        """Whether one sweep has room for both the first map's gradient and the queries'."""
        return self.key_heads <= 6

    def split(self, qkv: Ref) -> tuple[Heads, Heads, Heads]:
        keys = self.key_heads
        return Heads(qkv, 0, keys), Heads(qkv, keys, keys), Heads(qkv, 2 * keys, self.value_heads)

    def in_groups(self, heads: int) -> Callable[[Callable[[Index, int], None]], None]:
        """Runs the decorated `sweep(first, size)` on each group of heads whose sums fit."""

        def run(sweep: Callable[[Index, int], None]) -> None:
            if self.crowded:
                pl.loop(0, heads, step=MOST_HEADS)(lambda first: sweep(first, MOST_HEADS))
            else:
                sweep(0, heads)

        return run
