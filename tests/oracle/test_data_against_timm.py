"""The input pipeline against timm itself."""

import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from timm.data import auto_augment
from timm.data.readers.reader_image_folder import find_images_and_targets

from cait_jax import data
from cait_jax.data import randaugment

FILL = (124, 116, 104)


def picture(width, height, detail=6):
    coarse = (-(-height // detail), -(-width // detail), 3)
    pixels = np.random.default_rng(width).integers(10, 240, coarse, np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize(("size", "ratio"), [(224, 1.0), (224, 0.9), (224, 0.875), (385, 0.95)])
def test_the_evaluation_transform_is_timms(tmp_path, size, ratio, interpolation):
    ours = data.Preprocessing(size, ratio, interpolation=interpolation)
    theirs = timm.data.create_transform(size, crop_pct=ratio, interpolation=interpolation)
    shapes = np.random.default_rng(0).integers(20, 700, (25, 2)).tolist()
    for shape in [*shapes, (size, size), (size + 1, size), (size, size + 3), (4000, 3000)]:
        picture(*shape).save(tmp_path / "photo.jpg")
        expected = theirs(Image.open(tmp_path / "photo.jpg")).permute(1, 2, 0).numpy()
        np.testing.assert_array_equal(ours.normalize(ours.crop(tmp_path / "photo.jpg")), expected)


@pytest.mark.parametrize("name", auto_augment._RAND_INCREASING_TRANSFORMS)
@pytest.mark.parametrize("magnitude", [0, 3.3, 8.7, 10])
@pytest.mark.parametrize("sign", [-1, 1])
def test_each_randaugment_op_is_timms(monkeypatch, name, magnitude, sign):
    monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value: sign * value)
    settings = {"img_mean": FILL, "interpolation": Image.Resampling.BICUBIC}
    image = picture(224, 224)
    expected = auto_augment.AugmentOp(name, 1, magnitude, settings)(image)
    op = randaugment.OPS[name.removesuffix("Increasing").removesuffix("Rel")]
    difference = np.abs(op(np.asarray(image), sign * magnitude / 10, FILL) - np.int32(expected))
    if name in ("Rotate", "ShearX", "ShearY"):
        assert difference.mean() < 1
    else:
        assert difference.max() <= 1


@pytest.mark.parametrize("cutmix", [False, True])
def test_mixing_is_timms(cutmix):
    """With two rows, timm's partner (the batch reversed) is ours (the row before)."""
    pixels = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    preprocessing, labels = data.Preprocessing(16), np.int32([3, 1])
    batch = data.TrainBatch.zeros(2, 16)._replace(images=pixels, labels=labels, indices=labels)
    mixup = timm.data.Mixup(0.8, 1.0, num_classes=5)
    mixup._params_per_batch = lambda: (0.6, cutmix)
    np.random.seed(0)
    top, bottom, left, right = timm.data.mixup.rand_bbox((16, 16), 0.6)
    batch.mix_weight[:] = 1 if cutmix else 0.6
    batch.cutmix_box[:] = (left, top, right, bottom) if cutmix else 0

    np.random.seed(0)
    inputs = torch.tensor(preprocessing.normalize(pixels)).permute(0, 3, 1, 2)
    images, targets = mixup(inputs, torch.tensor(labels))
    augmentation = data.Augmentation(erase_probability=0)
    ours = data.finish_batch(
        batch, None, preprocessing=preprocessing, augmentation=augmentation, num_classes=5
    )
    np.testing.assert_allclose(ours[0], images.permute(0, 2, 3, 1), atol=1e-6)
    np.testing.assert_allclose(ours[1], targets, atol=1e-6)


def test_the_recorded_statistics_are_still_timms(tmp_path):
    script = runpy.run_path(str(Path(__file__).parents[1] / "data/recipe_statistics.py"))
    script["record"](tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == script["RECORD"].read_text()


def test_classes_are_numbered_as_timm_numbers_them(tmp_path):
    names = ["10", "9", "Zebra", "apple", "a b", "a_2", "a_11", "a-c"]
    for name in random.Random(0).sample(names, len(names)):
        (tmp_path / name).mkdir()
        picture(8, 8).save(tmp_path / name / "0.png")
    expected, _ = find_images_and_targets(str(tmp_path))
    split = data.open_split(data.DataConfig(str(tmp_path)))
    assert {example.name: example.label for example in split} == dict(expected)


def test_imagenet_names_are_in_timms_order():
    info = timm.data.ImageNetInfo()
    for label, name in enumerate(data.imagenet_class_names()):
        assert name.partition(" (")[0] in info.index_to_description(label).split(", ")
