import functools
import re
import statistics

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cait_jax import data

SIZE, CLASSES = 8, 5
PREPROCESSING = data.Preprocessing(SIZE)


def finisher(**augmentation):
    return functools.partial(
        data.finish_batch,
        preprocessing=PREPROCESSING,
        augmentation=data.Augmentation(**augmentation),
        num_classes=CLASSES,
    )


@pytest.fixture
def batch():
    rng = np.random.default_rng(0)
    return data.TrainBatch.zeros(16, SIZE)._replace(
        images=rng.integers(0, 256, (16, SIZE, SIZE, 3), np.uint8),
        labels=np.arange(16, dtype=np.int32) % CLASSES,
        indices=np.arange(16, dtype=np.int32),
        mix_weight=np.float32([0.3] * 8 + [1] * 8),
        cutmix_box=np.int32([[0, 0, 0, 0]] * 8 + [[1, 2, 7, 4]] * 8),
    )


def test_rows_mix_with_the_row_before(batch):
    images, targets = finisher()(batch, jax.random.key(0))
    plain = PREPROCESSING.normalize(batch.images)
    smooth = np.eye(CLASSES)[batch.labels] * 0.9 + 0.02
    for row in range(16):
        if row < 8:
            expected, own = 0.3 * plain[row] + 0.7 * plain[row - 1], 0.3
        else:
            expected, own = plain[row].copy(), 1 - 12 / 64
            expected[2:4, 1:7] = plain[row - 1, 2:4, 1:7]
        np.testing.assert_allclose(images[row], expected, atol=1e-6)
        label = own * smooth[row] + (1 - own) * smooth[row - 1]
        np.testing.assert_allclose(targets[row], label, atol=1e-6)


def test_an_image_is_never_mixed_with_its_own_copy(batch):
    batch.indices[[3, 11]] = batch.indices[[2, 10]]
    images, _ = finisher()(batch, jax.random.key(0))
    unmixed = np.isclose(images, PREPROCESSING.normalize(batch.images), atol=1e-6).all((1, 2, 3))
    assert unmixed.nonzero()[0].tolist() == [3, 11]


def test_erasing_fills_the_box_with_unit_noise(batch):
    batch.erase_box[:] = [1, 0, 8, 6]
    images, targets = finisher(mixup=0, cutmix=0, label_smoothing=0)(batch, jax.random.key(0))
    changed = ~np.isclose(images, PREPROCESSING.normalize(batch.images), atol=1e-6)
    assert changed[:, :6, 1:].all()
    assert changed.sum() == 16 * 6 * 7 * 3
    noise = np.asarray(images)[changed]
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.07)
    np.testing.assert_array_equal(targets, np.eye(CLASSES)[batch.labels])


def test_a_partner_brings_its_erased_box_along(batch):
    batch.erase_box[::2] = [1, 0, 5, 6]
    erased, _ = finisher(mixup=0, cutmix=0)(batch, jax.random.key(0))
    mixed, _ = finisher()(batch, jax.random.key(0))
    np.testing.assert_allclose(mixed[1:8], 0.3 * erased[1:8] + 0.7 * erased[:7], atol=1e-6)


def test_the_noise_is_normal_and_independent():
    whole = data.TrainBatch.zeros(4, 128)
    whole.erase_box[:] = [0, 0, 128, 128]
    finish = jax.jit(finisher(mixup=0, cutmix=0))
    noise = np.stack([finish(whole, jax.random.key(seed))[0] for seed in (0, 1)])
    for point in np.linspace(-3, 3, 25):  # the Kolmogorov-Smirnov bound at the 0.1% level
        share = statistics.NormalDist().cdf(point)
        assert (noise < point).mean() == pytest.approx(share, abs=1.95 / np.sqrt(noise.size))
    for axis in range(5):  # steps, rows, down, across and channels
        correlation = (noise * np.roll(noise, 1, axis)).mean()
        assert abs(correlation) < 5 / np.sqrt(noise.size)


@pytest.mark.parametrize("mesh_shape", [(8, 1), (2, 4)])
def test_sharding_changes_nothing_and_gathers_nothing(batch, mesh_shape):
    batch.erase_box[::3] = [1, 0, 5, 6]
    mesh = Mesh(np.reshape(jax.devices(), mesh_shape), ("data", "fsdp"))
    rows = NamedSharding(mesh, PartitionSpec(("data", "fsdp")))
    key = jax.random.key(1)
    sharded = jax.jit(finisher(), in_shardings=(rows, None), out_shardings=rows)
    compiled = sharded.lower(data.train_batch_spec(16, SIZE), key).compile()
    assert not re.search("all-gather|all-to-all|all-reduce", compiled.as_text())
    for ours, alone in zip(compiled(batch, key), jax.jit(finisher())(batch, key), strict=True):
        np.testing.assert_allclose(ours, alone, atol=1e-6)
