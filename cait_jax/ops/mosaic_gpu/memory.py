"""Moving queries, keys, values and their gradients between global and shared memory."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cait_jax.ops.mosaic_gpu.block import Block
from cait_jax.ops.mosaic_gpu.tiles import CHANNELS, ROWS, Index, Ref

# Matrix instructions read shared memory in atoms of 8 tokens by 16, 32 or 64 channels.
# Only 16 divides a head.
_ATOM_TOKENS, _ATOM_CHANNELS = _ATOM = (8, 16)
_RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # It moved in JAX 0.12.


def matrices(*shape: int, atom_width: int = _ATOM_CHANNELS, tiled: bool = True) -> Any:
    """The type of a stack of matrices that the matrix instructions can read."""
    tiling = [plgpu.TilingTransform((_ATOM_TOKENS, atom_width))] if tiled else []  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(2 * atom_width)  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=(*tiling, swizzle))


def _copies_in_strips(block: Block) -> bool:
    """Whether tokens are copied 8 at a time, through a second view of their shared memory.

    Pallas cuts an array into atoms only if its token count is a multiple of 8, which 196 is not,
    and padding would cost a pass over memory. The interpreter has neither that limit nor views.
    """
    return block.tokens % _ATOM_TOKENS != 0 and not block.interpret


def global_shape(block: Block, batch: int) -> tuple[int, ...]:
    """The shape, with a -1, in which kernels see a [batch, tokens, heads, channels] array."""
    return (batch, block.tokens, -1, _ATOM_CHANNELS)[: 4 if _copies_in_strips(block) else 3]


def pinned(slot: Index, step: Index) -> Index:
    """Returns `slot`, but so that the compiler takes it to change from step to step.

    It would otherwise work out every head's address before the loop, and spill to keep them.
    """
    return slot + (lax.optimization_barrier(jnp.int32(step)) >> 24)


class Heads(NamedTuple):
    """A run of heads of an array in global memory."""

    ref: Ref
    first: Index
    size: int

    def part(self, first: Index, size: int) -> "Heads":
        return Heads(self.ref, self.first + first, size)


class Buffer:
    """Slots in shared memory, each for some tokens of `heads`. Tokens past the end read as zero."""

    def __init__(self, block: Block, heads: Heads, tokens: int, slots: int) -> None:
        self.block, self.heads, self.tokens, self.slots = block, heads, tokens, slots
        self.strips = tokens // _ATOM_TOKENS if _copies_in_strips(block) else 0

    def scratch(self) -> Any:
        width = self.heads.size * CHANNELS
        memory = matrices(self.slots, self.tokens, width)
        if self.strips:
            atoms = (self.slots, self.strips, width // _ATOM_CHANNELS, *_ATOM)
            memory = _RefUnion(memory, matrices(*atoms, tiled=False))
        return memory, plgpu.Barrier(num_arrivals=self.strips or 1, num_barriers=self.slots)

    def start(self, refs: Any) -> None:
        memory, self.arrived = refs
        self.ref, self.atoms = memory if self.strips else (memory, memory)

    def per_head(self, slot: Index, heads: Sequence[Index] = ()) -> list[Ref]:
        """A [tokens, channels] matrix for each of `heads`, or by default for every head."""
        starts = (head * CHANNELS for head in heads or range(self.heads.size))
        return [self.ref.at[slot, :, pl.ds(start, CHANNELS)] for start in starts]

    def load(self, slot: Index, first_token: Index, first_head: Index = 0) -> None:
        """Takes its heads from `first_head` further on in the array."""
        for shared, in_global in self._pieces(slot, first_token, first_head):
            plgpu.copy_gmem_to_smem(in_global, shared, self.arrived.at[slot])

    def wait(self, slot: Index = 0) -> None:
        plgpu.barrier_wait(self.arrived.at[slot])

    def store(self, slot: Index, first_token: Index) -> None:
        plgpu.commit_smem()
        for shared, in_global in self._pieces(slot, first_token):
            plgpu.copy_smem_to_gmem(shared, in_global)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _pieces(
        self, slot: Index, first_token: Index, first_head: Index = 0
    ) -> Iterator[tuple[Ref, Ref]]:
        array, first, size = self.heads.part(first_head, self.heads.size)
        per_head = CHANNELS // _ATOM_CHANNELS if self.strips else CHANNELS
        image, channels = self.block.image, pl.ds(first * per_head, size * per_head)
        if not self.strips:
            yield self.ref.at[slot], array.at[image, pl.ds(first_token, self.tokens), channels]
        for strip in range(self.strips):
            tokens = pl.ds(first_token + strip * _ATOM_TOKENS, _ATOM_TOKENS)
            yield self.atoms.at[slot, strip].transpose((1, 0, 2)), array.at[image, tokens, channels]


class Rows(Buffer):
    """The block's own tokens, which stay in shared memory for all its sweeps."""

    def __init__(self, block: Block, heads: Heads) -> None:
        super().__init__(block, heads, ROWS, slots=1)

    def start(self, refs: Any) -> None:
        super().start(refs)
        pl.when(self.block.warpgroup == 0)(lambda: self.load(0, self.block.tile * ROWS))


class Columns(Buffer):
    """The tokens that warpgroup `of` meets in a sweep. Each step's are fetched as the last's go.

    A step's heads come as one group, or as an even number of `groups` that take turns in two slots.
    """

    def __init__(self, block: Block, heads: Heads, of: Index, groups: int = 1) -> None:
        self.of, self.groups, self.ahead = of, groups, min(groups, 2)
        first_group = heads.part(0, heads.size // groups)
        super().__init__(block, first_group, block.columns, slots=self.ahead * block.warpgroups)

    def start(self, refs: Any) -> None:
        super().start(refs)
        for group in range(self.ahead):
            self._fetch(0, group)

    def acquire(self, step: Index, group: Index = 0) -> list[Ref]:
        """Waits for the step's tokens and gives a matrix per head of the group."""
        self.wait(self._slot(group))
        return self.per_head(pinned(self._slot(group), step))

    def release(self, step: Index, group: Index = 0) -> None:
        """Refills the group's slot. A `commit_smem` must have shown that all warps are done."""
        later, successor = divmod(group + self.ahead, self.groups)
        pl.when(step + later < self.block.steps)(lambda: self._fetch(step + later, successor))

    def _fetch(self, step: Index, group: Index) -> None:
        self.load(
            self._slot(group), self.block.first_column(step, self.of), group * self.heads.size
        )

    def _slot(self, group: Index) -> Index:
        return self.ahead * self.block.warpgroup + group % self.ahead
