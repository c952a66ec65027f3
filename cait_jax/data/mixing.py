"""The device's part of the recipe: normalise, erase, Mixup or CutMix, smooth the labels."""

import jax
import jax.numpy as jnp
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
    size = batch.images.shape[1]
    images = preprocessing.normalize(jnp.asarray(batch.images))
    targets = jax.nn.one_hot(batch.labels, num_classes, dtype=jnp.float32)

    if augmentation.erase_probability:
        noise = jax.random.normal(key, images.shape, jnp.float32)
        images = jnp.where(_inside(jnp.asarray(batch.erase_box), size), noise, images)

    if augmentation.mixup or augmentation.cutmix:
        # The partner is the row before, so a device needs a single image from one other device.
        # It can be a copy where two shuffles meet or the batch is tiny; that row stays unmixed.
        mixed = batch.indices != jnp.roll(batch.indices, 1)
        box = jnp.where(mixed[:, None], batch.cutmix_box, 0)
        weight = jnp.where(mixed, batch.mix_weight, 1)
        images = _blend(images, jnp.where(_inside(box, size), 0, weight[:, None, None, None]))
        pasted = (box[:, 2] - box[:, 0]) * (box[:, 3] - box[:, 1]) / size**2
        targets = _blend(targets, (weight * (1 - pasted))[:, None])

    smoothing = augmentation.label_smoothing
    return images, targets * (1 - smoothing) + smoothing / num_classes


def _blend(
    rows: Float32[Array, "batch ..."], weight: Float32[Array, "batch ..."]
) -> Float32[Array, "batch ..."]:
    return weight * rows + (1 - weight) * jnp.roll(rows, 1, axis=0)


def _inside(boxes: Int32[Array, "batch 4"], size: int) -> Bool[Array, "batch size size 1"]:
    left, top, right, bottom = (boxes[:, side, None, None, None] for side in range(4))
    x, y = jnp.arange(size).reshape(1, 1, size, 1), jnp.arange(size).reshape(1, size, 1, 1)
    return (left <= x) & (x < right) & (top <= y) & (y < bottom)
