"""The device's part of the recipe: normalise, erase, Mixup or CutMix, smooth the labels."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, PRNGKeyArray

from cait_jax.data.batches import TrainBatch
from cait_jax.data.config import Augmentation
from cait_jax.data.preprocessing import Preprocessing


def finish_batch(
    batch: TrainBatch,
    key: PRNGKeyArray,
    *,
    preprocessing: Preprocessing,
    augmentation: Augmentation,
    num_classes: int,
) -> tuple[Float32[Array, "batch size size 3"], Float32[Array, "batch classes"]]:
    """The model's input and its soft targets, from a whole global batch. `key` seeds the noise."""
    rows, size = batch.images.shape[:2]
    # Each line of pixels is one axis here: XLA's CPU code for a last axis of 3 is 8 times slower.
    moments = np.array([preprocessing.mean, preprocessing.std], np.float32)
    mean, std = np.tile(moments, size).reshape(2, 1, 1, -1)
    images = (jnp.asarray(batch.images, jnp.float32).reshape(rows, size, -1) / 255 - mean) / std
    targets = jax.nn.one_hot(batch.labels, num_classes, dtype=jnp.float32)

    if augmentation.erase_probability:
        erased = _inside(jnp.asarray(batch.erase_box), size)
        images = jnp.where(erased, _normal_noise(key, rows, size), images)

    if augmentation.mixup or augmentation.cutmix:
        # The partner is the row before, so a device needs a single image from one other device.
        # Where two shuffles meet, or the batch is tiny, it can be a copy; that row stays unmixed.
        mixed = batch.indices != jnp.roll(batch.indices, 1)
        box = jnp.where(mixed[:, None], batch.cutmix_box, 0)
        weight = jnp.where(mixed, batch.mix_weight, 1)
        images = _blend(images, jnp.where(_inside(box, size), 0, weight[:, None, None]))
        pasted = (box[:, 2] - box[:, 0]) * (box[:, 3] - box[:, 1]) / size**2
        targets = _blend(targets, (weight * (1 - pasted))[:, None])

    smoothing = augmentation.label_smoothing
    return images.reshape(batch.images.shape), targets * (1 - smoothing) + smoothing / num_classes


def _normal_noise(key: PRNGKeyArray, rows: int, size: int) -> Float32[Array, "batch size 3*size"]:
    """Hashes each value's place: on a CPU, `jax.random.normal` outlasts the rest of the recipe."""
    places = jnp.arange(size * size * 3, dtype=jnp.uint32).reshape(1, size, -1)
    bits = places + jax.random.bits(key, (rows, 1, 1), jnp.uint32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # from MurmurHash3's finaliser
        bits = (bits ^ bits >> shift) * jnp.uint32(factor)
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) / 2**22 - 1  # strictly inside (-1, 1)
    return 2**0.5 * jax.lax.erf_inv(uniform)


def _blend(
    rows: Float32[Array, "batch ..."], weight: Float32[Array, "batch ..."]
) -> Float32[Array, "batch ..."]:
    return weight * rows + (1 - weight) * jnp.roll(rows, 1, axis=0)


def _inside(boxes: Int32[Array, "batch 4"], size: int) -> Bool[Array, "batch size 3*size"]:
    left, top, right, bottom = (boxes[:, side, None, None] for side in range(4))
    x, y = jnp.arange(3 * size)[None, None, :], jnp.arange(size)[None, :, None]
    return (3 * left <= x) & (x < 3 * right) & (top <= y) & (y < bottom)
