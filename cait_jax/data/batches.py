"""What travels from the host to the devices. Every field has one entry per row."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int32, UInt8


class TrainBatch(NamedTuple):
    """Augmented images, and what `finish_batch` is to do to them."""

    images: UInt8[np.ndarray, "rows size size 3"]
    labels: Int32[np.ndarray, " rows"]
    indices: Int32[np.ndarray, " rows"]  # each image's place in the split
    erase_box: Int32[np.ndarray, "rows 4"]  # left, top, right, bottom
    mix_weight: Float32[np.ndarray, " rows"]  # Mixup's weight on the row's own image
    cutmix_box: Int32[np.ndarray, "rows 4"]

    @classmethod
    def zeros(cls, rows: int, image_size: int) -> "TrainBatch":
        return cls(
            images=np.zeros((rows, image_size, image_size, 3), np.uint8),
            labels=np.zeros(rows, np.int32),
            indices=np.zeros(rows, np.int32),
            erase_box=np.zeros((rows, 4), np.int32),
            mix_weight=np.zeros(rows, np.float32),
            cutmix_box=np.zeros((rows, 4), np.int32),
        )


class EvalBatch(NamedTuple):
    images: UInt8[np.ndarray, "rows size size 3"]
    labels: Int32[np.ndarray, " rows"]
    valid: Bool[np.ndarray, " rows"]  # False for padding and for broken images
    broken: Bool[np.ndarray, " rows"]


def train_batch_spec(batch_size: int, image_size: int) -> TrainBatch:
    """A batch's shapes and types, for compiling without data."""
    import jax

    return jax.tree.map(
        lambda field: jax.ShapeDtypeStruct((batch_size, *field.shape[1:]), field.dtype),
        TrainBatch.zeros(0, image_size),
    )
