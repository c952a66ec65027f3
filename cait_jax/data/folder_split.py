"""Images in one folder per class."""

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
from jaxtyping import Bool, Int, Shaped

from cait_jax.data.class_names import readable
from cait_jax.data.listing import Listing, list_images
from cait_jax.data.split import Example, Split, digest, stratified_share
from cait_jax.errors import CaitError

logger = logging.getLogger(__name__)

_FILES_SAMPLED, _BYTES_SAMPLED = 256, 65536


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

    @classmethod
    def scan(cls, folder: Path) -> "FolderSplit":
        listing = list_images(folder)
        classes = _class_of_each(folder, listing)
        inside = classes != listing.paths
        if not inside.any():
            raise CaitError(
                f"{folder} has no images in class folders. "
                f"Arrange them as {folder}/cat/1.jpg, {folder}/dog/2.jpg and so on."
            )
        if loose := np.count_nonzero(~inside):
            logger.warning("Skipping %d images in %s that are in no class folder.", loose, folder)

        found, positions = np.unique(classes[inside], return_inverse=True)
        names = [unicodedata.normalize("NFC", os.fsdecode(name)) for name in found]
        order = sorted(range(len(names)), key=lambda i: _natural_order(names[i]))
        labels = np.argsort(order).astype(np.int32)[positions]
        return cls(folder, listing.select(inside), labels, readable([names[i] for i in order]))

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
                file.seek(max(0, (self._listing.sizes[index] - _BYTES_SAMPLED) // 2))
                glimpses.append(file.read(_BYTES_SAMPLED))
        return digest(*self._listing, self._labels, *glimpses)

    def hold_out(self, share: float) -> tuple[Split, Split]:
        """Picks by a hash of the name, so that adding images moves few of the others across."""
        hashes = (hashlib.blake2s(p, digest_size=8).digest() for p in self._listing.paths.tolist())
        held = stratified_share(self._labels, np.frombuffer(b"".join(hashes), "<u8"), share)
        return self._select(~held), self._select(held)

    def _select(self, chosen: Bool[np.ndarray, " images"]) -> Split:
        listing = self._listing.select(chosen)
        return FolderSplit(self._folder, listing, self._labels[chosen], self.class_names)


def is_imagenet_validation(folder: Path) -> bool:
    """ImageNet's validation archive unpacks into one folder, without classes."""
    return (folder / "ILSVRC2012_val_00000001.JPEG").exists()


def _class_of_each(folder: Path, listing: Listing) -> Shaped[np.ndarray, " images"]:
    """The top folder of each path; for an image that is in none, the path itself."""
    classes = [path.partition(b"/")[0] for path in listing.paths.tolist()]
    if is_imagenet_validation(folder):  # Its labels ship with TFDS, which need not be imported.
        spec = importlib.util.find_spec("tensorflow_datasets")
        assert spec and spec.origin
        labels = Path(spec.origin).parent / "datasets/imagenet2012/validation_labels.txt"
        ids = enumerate(labels.read_bytes().split(), start=1)
        by_name = {b"ILSVRC2012_val_%08d.JPEG" % number: wordnet_id for number, wordnet_id in ids}
        classes = [by_name.get(name, name) for name in classes]
    return np.array(classes, bytes)


def _natural_order(name: str) -> list[str | int]:
    """timm's order of classes: letter case aside, and "9" before "10"."""
    return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"(\d+)", name.lower()))]
