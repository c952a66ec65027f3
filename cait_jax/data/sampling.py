"""Which example fills which row of which batch."""

import functools

import numpy as np
from jaxtyping import Int


def batch_indices(
    size: int, *, batch_size: int, repeats: int, seed: int, step: int
) -> Int[np.ndarray, " batch"]:
    """The examples of one global batch, drawn from an endless run of shuffles of the split.

    Copies come in interleaved pairs, A B A B A B C D C D C D: close enough to share a decode, and
    never next to each other, because each row is mixed with the one before it.
    """
    rows = np.arange(batch_size)
    slots = rows // (2 * repeats) * 2 + rows % 2
    shuffles, places = np.divmod(step * (int(slots.max()) + 1) + slots, size)
    indices = np.empty(batch_size, np.int32)
    for shuffle in range(shuffles.min(), shuffles.max() + 1):
        here = shuffles == shuffle
        indices[here] = _shuffled(size, seed, shuffle)[places[here]]
    return indices


@functools.lru_cache(maxsize=4)
def _shuffled(size: int, seed: int, shuffle: int) -> Int[np.ndarray, " size"]:
    # Unlike Generator, RandomState promises the same numbers in every version of NumPy.
    bits = np.random.PCG64([seed % 2**64, shuffle])
    return np.random.RandomState(bits).permutation(size).astype(np.int32)
