"""Images in one folder per class, with or without a folder per split above them."""

import contextlib
import functools
import hashlib
import importlib.util
import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int

from cait_jax.data.class_names import readable
from cait_jax.data.listing import Listing, list_images, subfolders
from cait_jax.data.split import (
    EVAL_NAMES,
    TRAIN_NAMES,
    WHOLE,
    Example,
    Source,
    Split,
    digest,
    stratified_share,
)
from cait_jax.errors import CaitError

logger = logging.getLogger(__name__)

_FILES_SAMPLED = 1000


class FolderSplit(Split):
    def __init__(
        self,
        folder: Path,
        listing: Listing,
        labels: Int[np.ndarray, " images"],
        class_names: tuple[str, ...],
    ) -> None:
        self._folder = folder
        self._listing = listing
        self._labels = labels
        self.class_names = class_names

    def __len__(self) -> int:
        return len(self._labels)

    def read(self, indices: Sequence[int]) -> list[Example]:
        paths = [os.path.join(self._folder, os.fsdecode(self._listing.paths[i])) for i in indices]
        return [Example(p, p, int(self._labels[i])) for p, i in zip(paths, indices, strict=True)]

    @functools.cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        """Every file's name and size, and a look inside some: reading all could take hours."""
        glimpses = []
        for index in range(0, len(self), len(self) // _FILES_SAMPLED + 1):
            with contextlib.suppress(OSError), open(self[index].name, "rb") as file:
                file.seek(max(0, self._listing.sizes[index] // 2 - 2048))
                glimpses.append(file.read(4096))
        return digest(*self._listing, self._labels, np.frombuffer(b"".join(glimpses), np.uint8))

    def subset(self, chosen: Bool[np.ndarray, " images"]) -> "FolderSplit":
        listing = Listing(*(column[chosen] for column in self._listing))
        return FolderSplit(self._folder, listing, self._labels[chosen], self.class_names)

    def held_out(self, share: float) -> Bool[np.ndarray, " images"]:
        """Picks by a hash of the name, so that adding images moves few of the others across."""
        hashes = (hashlib.blake2s(path, digest_size=8).digest() for path in self._listing.paths)
        return stratified_share(self._labels, np.frombuffer(b"".join(hashes), "<u8"), share)


class FolderSource(Source):
    def __init__(self, folder: str) -> None:
        self.name = folder
        self._root = Path(folder).expanduser().absolute()
        if not self._root.is_dir():
            raise CaitError(
                f"There is no folder {folder}. A data source is 'sample', 'tfds:<name>' or a local "
                "folder with a subfolder of images for each class."
            )
        self._children = subfolders(self._root)
        named = [name for name in self._children if name.lower() in TRAIN_NAMES + EVAL_NAMES]
        # Among "bus" and "car", a "train" that holds only images is a class.
        labelled = [name for name in named if _has_labels(self._root / name)]
        if not labelled and named and named == self._children:
            raise CaitError(
                f"{folder} has splits ({', '.join(named)}) but no classes. "
                "Put each split's images in a subfolder for each class."
            )
        self.split_names = labelled or [WHOLE]
        if labelled and (ignored := [name for name in self._children if name not in labelled]):
            logger.warning(
                "%s has the splits %s. Not used unless named as a split: %s.",
                *(folder, ", ".join(labelled), ", ".join(ignored)),
            )

    def open(self, split: str) -> FolderSplit:
        folder = self._find(split)
        listing = list_images(folder)
        if _is_imagenet_validation(folder):
            classes = _imagenet_validation_classes(listing)
        else:
            classes = np.array([path.partition(b"/")[0] for path in listing.paths.tolist()], bytes)
        inside = classes != listing.paths
        if not inside.any():
            raise CaitError(
                f"{folder} has no images in class folders. "
                f"Arrange them as {folder / 'cat' / '1.jpg'}, {folder / 'dog' / '2.jpg'} and so on."
            )
        if not inside.all():
            logger.warning(
                "Skipping %d images in %s that are in no class.", (~inside).sum(), folder
            )

        found, labels = np.unique(classes[inside], return_inverse=True)
        names = [unicodedata.normalize("NFC", os.fsdecode(name)) for name in found]
        order = sorted(range(len(names)), key=lambda i: _natural_order(names[i]))
        labels = np.argsort(order).astype(np.int32)[labels]
        listing = Listing(*(column[inside] for column in listing))
        return FolderSplit(folder, listing, labels, readable([names[i] for i in order]))

    def hold_out(self, split: str, share: float) -> tuple[Split, Split]:
        whole = self.open(split)
        held = whole.held_out(share)
        return whole.subset(~held), whole.subset(held)

    def overlap(self, first: str, second: str) -> bool:
        a, b = self._find(first).resolve(), self._find(second).resolve()
        return a.is_relative_to(b) or b.is_relative_to(a)

    def _find(self, split: str) -> Path:
        for name in [split, *(c for c in self._children if c.casefold() == split.casefold())]:
            if (self._root / name).is_dir():
                return self._root / name
        raise CaitError(
            f"{self.name} has no split {split!r}. Leave the split unset, or name one of its "
            f"folders: {', '.join(self._children[:10])}."
        )


def _natural_order(name: str) -> list[str | int]:
    """timm's order of classes: letter case aside, and "9" before "10"."""
    return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"(\d+)", name.lower()))]


def _has_labels(folder: Path) -> bool:
    return _is_imagenet_validation(folder) or bool(subfolders(folder))


def _is_imagenet_validation(folder: Path) -> bool:
    """ImageNet's validation archive unpacks into one folder, without classes."""
    return (folder / "ILSVRC2012_val_00000001.JPEG").exists()


def _imagenet_validation_classes(listing: Listing) -> np.ndarray:
    """Their labels ship with TFDS, which need not be imported for that."""
    package = Path(importlib.util.find_spec("tensorflow_datasets").origin).parent  # type: ignore[union-attr, arg-type]
    ids = (package / "datasets/imagenet2012/validation_labels.txt").read_bytes().split()
    classes = {
        b"ILSVRC2012_val_%08d.JPEG" % (i + 1): wordnet_id for i, wordnet_id in enumerate(ids)
    }
    return np.array([classes.get(path, path) for path in listing.paths])
