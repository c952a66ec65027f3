"""One thread block's share of the work: 64 tokens of one image, against all of that image.

The 64 tokens are the *rows* of every tile. They are queries, except in the kernel for the
gradients of keys and values, where they are keys. A *sweep* passes over the image's tokens as
*columns*, a few per step. Where a block has two warpgroups, they take alternate runs of columns.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cait_jax.ops.mosaic_gpu.tiles import ROWS, Index


class Part(Protocol):
    """Something that needs shared memory."""

    def scratch(self) -> Any:
        """The types of its buffers and barriers."""

    def start(self, refs: Any) -> None:
        """Takes them, and starts any copies."""


class Sum:
    """Something that a sweep adds up, in registers."""

    def scratch(self) -> Any:
        return ()

    def start(self, refs: Any) -> None:
        pass

    def zero(self) -> Any:
        raise NotImplementedError

    def add(self, total: Any, step: Index, term: Any) -> Any:
        raise NotImplementedError

    def finish(self, total: Any) -> Any:
        """Runs after the last step, while the sweep still has its memory."""
        return total

    def store(self, total: Any) -> None:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Block:
    """The shape of a thread block's work. Members that give a position work only in a kernel."""

    tokens: int
    warpgroups: int
    columns: int = 16  # Per warpgroup and step.
    interpret: Any = None

    @property
    def tiles(self) -> int:
        return pl.cdiv(self.tokens, ROWS)

    @property
    def steps(self) -> int:
        return pl.cdiv(self.tokens, self.warpgroups * self.columns)

    @property
    def image(self) -> Index:
        return lax.axis_index("image")

    @property
    def tile(self) -> Index:
        return lax.axis_index("tile")

    @property
    def warpgroup(self) -> Index:
        return lax.axis_index("warpgroup")

    def first_column(self, step: Index, warpgroup: Index) -> Index:
        return (step * self.warpgroups + warpgroup) * self.columns

    def sweep(
        self,
        terms: Callable[[Index], Sequence[Any]],
        sums: Sequence[Sum],
        inputs: Sequence[Part],
        first: Sequence[Callable[[], None]] = (),
    ) -> None:
        """Adds `terms(step)` to `sums` at each step. `first` runs while `inputs` are fetched."""

        def add(step: Index, totals: list[Any]) -> list[Any]:
            return [s.add(t, step, x) for s, t, x in zip(sums, totals, terms(step), strict=True)]

        @using(*inputs, *sums)
        def totals() -> list[Any]:
            for action in first:
                action()
            totals = lax.fori_loop(0, self.steps, add, [s.zero() for s in sums])
            return [s.finish(total) for s, total in zip(sums, totals, strict=True)]

        for s, total in zip(sums, totals, strict=True):
            s.store(total)

    def launch(self, kernel: Callable[..., None], batch: int, out_type: Any) -> Any:
        """Makes `kernel` a function of arrays, with a block for each tile of each image."""
        return plgpu.kernel(
            kernel,
            out_type=out_type,
            grid=(batch, self.tiles),
            grid_names=("image", "tile"),
            num_threads=self.warpgroups,
            thread_name="warpgroup",
            compiler_params=plgpu.CompilerParams(
                approx_math=True,
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                unsafe_no_auto_barriers=True,  # `commit_smem` is placed where warps must meet.
                reduction_scratch_bytes=0,
            ),
            interpret=self.interpret,
        )


def using(*parts: Part) -> Callable[[Callable[[], Any]], Any]:
    """Runs the decorated function at once, with memory for `parts`, and gives its result.

    All warpgroups meet on the way in, so the memory of an earlier call is free to reuse.
    """

    def run(body: Callable[[], Any]) -> Any:
        def scoped(*refs: Any) -> Any:
            for part, its_refs in zip(parts, refs, strict=True):
                part.start(its_refs)
            return body()

        return pl.run_scoped(scoped, *(p.scratch() for p in parts), collective_axes="warpgroup")

    return run
