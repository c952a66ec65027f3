"""The bundled part of Fashion-MNIST (credit and licence: assets/README.md)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from cait_jax.data.split import Example, Source, Split, digest, stratified_share
from cait_jax.errors import CaitError

_CLASS_NAMES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


class SampleSplit(Split):
    class_names = _CLASS_NAMES

    def __init__(
        self, images: UInt8[np.ndarray, "n 28 28"], labels: UInt8[np.ndarray, " n"]
    ) -> None:
        self._images = np.stack([images] * 3, axis=-1)
        self._images.flags.writeable = False
        self._labels = labels.tolist()
        self.fingerprint = digest(images, labels)

    def __len__(self) -> int:
        return len(self._labels)

    def read(self, indices: Sequence[int]) -> list[Example]:
        return [Example(f"sample image {i}", self._images[i], self._labels[i]) for i in indices]


class SampleSource(Source):
    name = "sample"
    split_names = ("train", "test")

    def open(self, split: str) -> Split:
        return SampleSplit(*self._arrays(split))

    def hold_out(self, split: str, share: float) -> tuple[Split, Split]:
        images, labels = self._arrays(split)
        held = stratified_share(labels, np.arange(len(labels)), share)
        return SampleSplit(images[~held], labels[~held]), SampleSplit(images[held], labels[held])

    def _arrays(self, split: str) -> tuple[UInt8[np.ndarray, "n 28 28"], UInt8[np.ndarray, " n"]]:
        if split.lower() not in self.split_names:
            raise CaitError(f"The sample has no split {split!r}. Use 'train' or 'test'.")
        with np.load(Path(__file__).parent / "assets/fashion_mnist.npz") as arrays:
            return arrays[f"{split.lower()}_images"], arrays[f"{split.lower()}_labels"]
