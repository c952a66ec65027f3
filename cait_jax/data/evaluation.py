"""Evaluation crops, for a whole split or for a stream of images."""

import collections
import contextlib
import functools
import math
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from jaxtyping import UInt8

from cait_jax.data.batches import EvalBatch
from cait_jax.data.broken import report_broken
from cait_jax.data.decoding import BrokenImageError, ImageSource
from cait_jax.data.pipeline import Broken, Piece, cut, prefetched
from cait_jax.data.preprocessing import Preprocessing
from cait_jax.data.split import Split
from cait_jax.data.workers import usable_cores
from cait_jax.errors import CaitError

Item = TypeVar("Item", bound=ImageSource)

# Pillow does nearly all the work with the interpreter lock released, so threads go a long way.
_MAX_THREADS = 16

# A run evaluates many times, and once is enough to name a broken image.
_reported: weakref.WeakKeyDictionary[Split, set[str]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def eval_batches(
    split: Split,
    preprocessing: Preprocessing,
    *,
    batch_size: int,
    rows: slice = slice(None),
    workers: int | None = None,
) -> Iterator[Iterator[EvalBatch]]:
    """This host's `rows` of each batch of the split, padded to one shape. `workers` are threads.

    Pass the number of broken images, summed over all hosts, to `check_broken`.
    """
    load = functools.partial(_load, split, preprocessing, batch_size)
    steps = range(math.ceil(len(split) / batch_size))
    pieces = cut(range(batch_size)[rows], preprocessing.image_size)

    def reporting(batches: Iterator[tuple[EvalBatch, Broken]]) -> Iterator[EvalBatch]:
        for batch, broken in batches:
            report_broken(broken, _reported.setdefault(split, set()))
            yield batch

    with prefetched(load, steps, pieces, workers or min(usable_cores(), _MAX_THREADS)) as batches:
        yield reporting(batches)


def crop_images(
    images: Iterable[Item], preprocessing: Preprocessing
) -> Iterator[tuple[Item, UInt8[np.ndarray, "size size 3"] | CaitError]]:
    """Each image, in order, with its evaluation crop or the error that says why it has none."""

    def crop(image: Item) -> tuple[Item, np.ndarray | CaitError]:
        try:
            return image, preprocessing.crop(image)
        except CaitError as error:
            return image, CaitError(str(error))  # without the traceback, which holds the pixels

    threads = min(usable_cores(), _MAX_THREADS)
    pending: collections.deque[Future[tuple[Item, np.ndarray | CaitError]]] = collections.deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for image in images:
            pending.append(pool.submit(crop, image))
            if getattr(image, "tile", None):  # A PIL image still tied to its file cannot be shared.
                pending[-1].result()
            if len(pending) > 4 * _MAX_THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _load(
    split: Split, preprocessing: Preprocessing, batch_size: int, piece: Piece
) -> tuple[EvalBatch, Broken]:
    step, rows = piece
    size, first = preprocessing.image_size, step * batch_size
    batch = EvalBatch(
        images=np.zeros((len(rows), size, size, 3), np.uint8),
        labels=np.zeros(len(rows), np.int32),
        valid=np.zeros(len(rows), bool),
        broken=np.zeros(len(rows), bool),
    )
    broken: Broken = {}
    indices = range(first + rows.start, min(first + rows.stop, len(split)))
    for place, example in enumerate(split.read(indices)):
        try:
            batch.images[place] = preprocessing.crop(example.image)
            batch.labels[place], batch.valid[place] = example.label, True
        except BrokenImageError as error:
            batch.broken[place], broken[example.name] = True, error.reason
    return batch, broken
