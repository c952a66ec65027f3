"""The Grain pipeline of training and evaluation: pieces of batches, loaded in parallel."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from cait_jax.data.batches import EvalBatch, TrainBatch

Batch = TypeVar("Batch", TrainBatch, EvalBatch)
Piece: TypeAlias = tuple[int, range]  # a step, and some rows of its global batch
Broken: TypeAlias = dict[str, str]  # why each of some images, by name, cannot be used

_PIECE_PIXELS = 24 * 224**2  # enough to dwarf the cost of handing a piece over


@contextlib.contextmanager
def prefetched(
    load: Callable[[Piece], tuple[Batch, Broken]],
    steps: range,
    pieces: Sequence[range],
    threads: int,
) -> Iterator[Iterator[tuple[Batch, Broken]]]:
    """One batch per step, made of `pieces`. Loading starts at once and stays a little ahead."""
    import grain  # slow to import, and prediction does without it

    def load_nth(n: int) -> tuple[Batch, Broken]:
        step, piece = divmod(n, len(pieces))
        return load((steps[step], pieces[piece]))

    dataset = (
        grain.MapDataset.range(len(steps) * len(pieces))
        .map(load_nth)
        .to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=2 * threads))
        .batch(len(pieces), batch_fn=_join)
    )
    batches = iter(grain.experimental.ThreadPrefetchIterDataset(dataset, prefetch_buffer_size=2))
    try:
        batches.start_prefetch()
        yield batches
    finally:
        batches.close()
        # Grain closes it again when it is collected, which prints an error if Python is exiting.
        batches.close = lambda: None


def cut(rows: range, image_size: int, multiple: int = 1) -> list[range]:
    """Divides `rows` into pieces of similar cost, only ever at a multiple of `multiple`."""
    length = max(1, _PIECE_PIXELS // image_size**2 // multiple) * multiple
    starts = range(rows.start - rows.start % length, rows.stop, length)
    return [range(max(start, rows.start), min(start + length, rows.stop)) for start in starts]


def _join(pieces: Sequence[tuple[Any, Broken]]) -> tuple[Any, Broken]:
    if len(pieces) == 1:
        return pieces[0]
    batches, broken = zip(*pieces, strict=True)
    batch = batches[0]._make(np.concatenate(field) for field in zip(*batches, strict=True))
    return batch, {name: reason for some in broken for name, reason in some.items()}
