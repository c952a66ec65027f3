"""The endless stream of training batches."""

import contextlib
from collections.abc import Callable, Iterator

from cait_jax.data.batches import TrainBatch
from cait_jax.data.broken import check_broken, report_broken
from cait_jax.data.config import Augmentation
from cait_jax.data.pipeline import Broken, Piece, cut, prefetched
from cait_jax.data.preprocessing import Preprocessing
from cait_jax.data.split import Split
from cait_jax.data.workers import in_processes, usable_cores

_LAST_STEP = 2**40
_MOST_KEPT = 100_000  # images of up to 32 px: about 350 MB
_FEW_CORES = 4  # up to here, threads rarely wait for the interpreter lock


@contextlib.contextmanager
def train_batches(
    split: Split,
    preprocessing: Preprocessing,
    augmentation: Augmentation,
    *,
    batch_size: int,
    seed: int,
    start_step: int = 0,
    rows: slice = slice(None),
    workers: int | None = None,
) -> Iterator[Iterator[TrainBatch]]:
    """This host's `rows` of the global batch for every step from `start_step` on.

    Each row depends only on the seed, the step and its place in the global batch. `workers` is a
    number of processes; 0 uses threads, and None chooses.
    """
    # These import OpenCV, which prediction does without.
    from cait_jax.data.augmenting import SMALL, Augmenter, stop_opencv_threads
    from cait_jax.data.train_loader import TrainLoader

    own_rows, size, cores = range(batch_size)[rows], preprocessing.image_size, usable_cores()
    if workers is None:
        workers = 0 if cores <= _FEW_CORES else min(cores - 2, max(4, len(own_rows) // 4), 48)
    # Tiny images spend their time in Python, where a second thread only gets in the way.
    threads = workers or (1 if size <= SMALL else min(cores, 2 * _FEW_CORES))
    pieces = cut(own_rows, size, multiple=2 * augmentation.repeats)
    if not workers:
        stop_opencv_threads()

    load: Callable[[Piece], tuple[TrainBatch, Broken]]
    # Decoding is most of what a tiny image costs. Each process would need a copy of its own.
    keep = not workers and size <= SMALL and len(split) <= _MOST_KEPT
    augmenter = Augmenter(preprocessing, augmentation)
    load = TrainLoader(split, augmenter, batch_size, seed, memory={} if keep else None)
    with (
        in_processes(load, workers) if workers else contextlib.nullcontext(load) as load,
        prefetched(load, range(start_step, _LAST_STEP), pieces, threads) as batches,
    ):
        yield _watch_for_broken(batches, len(split), augmentation.repeats)


def _watch_for_broken(
    batches: Iterator[tuple[TrainBatch, Broken]], size: int, repeats: int
) -> Iterator[TrainBatch]:
    reported: set[str] = set()
    rows = 0
    for batch, broken in batches:
        rows += len(batch.labels)
        if broken:
            report_broken(broken, reported)
            # Judged against the images drawn so far, but not so few that chance decides.
            check_broken(len(reported), min(size, max(rows // repeats, 1000)))
        yield batch
