"""What every source provides: labelled images with random access."""

import abc
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Integer

from cait_jax.data.class_names import match_classes
from cait_jax.data.decoding import ImageSource

HOLDOUT = "holdout"
WHOLE = "."  # the only split of a folder that has none
TRAIN_NAMES = ("train", "training")
EVAL_NAMES = ("val", "valid", "validation", "test", "testing")  # in order of preference


class Example(NamedTuple):
    name: str  # tells a person where to find it
    image: ImageSource  # not yet decoded
    label: int


class Split(abc.ABC):
    """A list of examples. It is pickled to reach worker processes."""

    class_names: tuple[str, ...]
    fingerprint: str  # depends on the images, labels and order, not on where they are stored

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, indices: Sequence[int]) -> list[Example]:
        """Several examples at once, so that remote storage can fetch them side by side."""

    def __getitem__(self, index: int) -> Example:
        return self.read([range(len(self))[index]])[0]


class Relabelled(Split):
    """A split whose labels index another list of classes."""

    def __init__(self, split: Split, class_names: Sequence[str], *, problem: str) -> None:
        self._split = split
        self._labels = match_classes(split.class_names, class_names, problem=problem)
        self.class_names = tuple(class_names)
        self.fingerprint = digest(split.fingerprint, self._labels)

    def __len__(self) -> int:
        return len(self._split)

    def read(self, indices: Sequence[int]) -> list[Example]:
        return [e._replace(label=self._labels[e.label]) for e in self._split.read(indices)]


class Source(abc.ABC):
    """A dataset with named splits."""

    name: str  # for messages
    split_names: Sequence[str]

    @abc.abstractmethod
    def open(self, split: str) -> Split: ...

    @abc.abstractmethod
    def hold_out(self, split: str, share: float) -> tuple[Split, Split]:
        """Divides a split in two, the same way every time: the rest, and `share` of it."""

    def overlap(self, first: str, second: str) -> bool:
        """Whether two splits have images in common."""
        return first.casefold() == second.casefold()


def stratified_share(
    labels: Integer[np.ndarray, " n"], ranks: Integer[np.ndarray, " n"], share: float
) -> Bool[np.ndarray, " n"]:
    """Marks the lowest-ranked `share` of each class: at least one image, but never all of them."""
    counts = np.bincount(labels)
    chosen = np.zeros(len(labels), bool)
    for members in np.split(np.lexsort((ranks, labels)), np.cumsum(counts)[:-1]):
        chosen[members[: min(max(1, round(share * len(members))), len(members) - 1)]] = True
    return chosen


def digest(*parts: object) -> str:
    """A short hash of arrays and plain values."""
    state = hashlib.sha256()
    for part in parts:
        value = part.tobytes() if isinstance(part, np.ndarray) else part
        state.update(value if isinstance(value, bytes) else ascii(value).encode())
    return state.hexdigest()[:16]
