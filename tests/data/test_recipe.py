"""The recipe as a whole has timm's statistics, and each part can be turned off."""

import dataclasses
import json
import runpy
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cait_jax import data
from cait_jax.data import boxes, resizing, train_loader
from cait_jax.data.augmenting import Augmenter

timm = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("recipe_statistics.py"))))
RECORDED = json.loads(timm.RECORD.read_text())
COUNT = 6000
OFF = data.Augmentation(1, 0, False, 0, 0, 0, 0, 0, 0, 1)


class Copies(data.Split):
    class_names, fingerprint = ("a", "b"), ""

    def __init__(self, image):
        self.image = image

    def __len__(self):
        return 10**5

    def read(self, indices):
        return [data.Example("", self.image, 0) for _ in indices]


def masks(sides):
    left, top, right, bottom = sides.T[..., None, None]
    y, x = np.mgrid[: timm.SIZE, : timm.SIZE]
    return (left <= x) & (x < right) & (top <= y) & (y < bottom)


@pytest.fixture(scope="module")
def samples(take):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train_loader, "MIX_ROWS", 1)  # as many draws as there are images
        (batch,) = take(Copies(timm.photo()), 1, size=timm.SIZE, batch_size=COUNT)
    cut = masks(batch.cutmix_box)
    return (
        timm.describe_images(batch.images)
        | timm.describe_masks("erased", masks(batch.erase_box))
        | timm.describe_masks("cut", cut)
        | {"own label": 0.9 * batch.mix_weight * (1 - cut.mean((1, 2))) + 0.05}
    )


@pytest.mark.parametrize("name", RECORDED)
def test_distribution_matches_timm(samples, name):
    points, shares = np.transpose(RECORDED[name])
    ours = (samples[name][:, None] <= points).mean(0)
    # The Kolmogorov-Smirnov bound at the 0.1% level, against timm's 20,000 draws.
    assert np.abs(ours - shares).max() < 1.95 * np.sqrt(1 / COUNT + 1 / 20_000)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(33, 100), st.integers(0))
def test_resized_crop_is_pillows(picture, width, height, size, seed):
    image = picture(width, height, seed, detail=30)
    augmenter = Augmenter(data.Preprocessing(size), dataclasses.replace(OFF, min_crop_area=0.08))
    box = boxes.crop_box(Random(seed), width, height, 0.08)
    assert 0 <= box.left < box.right <= width
    assert 0 <= box.top < box.bottom <= height
    expected = np.asarray(image.crop(box).resize((size, size), Image.Resampling.BICUBIC), int)
    assert np.abs(augmenter.augment(image, Random(seed)) - expected).mean() < 0.5


def test_resizing_works_without_the_vectorised_library(picture, monkeypatch):
    fast = resizing.resize(picture(detail=30), 40, "bicubic")
    monkeypatch.setattr(resizing, "simd", None)
    assert np.abs(resizing.resize(picture(detail=30), 40, "bicubic") - fast.astype(int)).max() <= 1


def test_a_large_photo_is_shrunk_without_changing_its_crops(picture, tmp_path):
    picture(2000, 1500, detail=300).save(tmp_path / "large.jpg", quality=95)
    augmenter = Augmenter(data.Preprocessing(64), dataclasses.replace(OFF, min_crop_area=0.08))
    shrunk, whole = augmenter.decode(tmp_path / "large.jpg"), Image.open(tmp_path / "large.jpg")
    assert shrunk.size == (500, 375)
    contrast = [
        np.mean([augmenter.augment(image, Random(seed)).std() for seed in range(30)])
        for image in (shrunk, whole)
    ]
    assert contrast[0] == pytest.approx(contrast[1], rel=0.05)


@pytest.mark.parametrize("size", [32, 40])
def test_with_everything_off_a_row_is_the_evaluation_crop(picture, take, size):
    (batch,) = take(Copies(picture()), 1, size=size, augmentation=OFF, batch_size=5)
    assert (batch.images == data.Preprocessing(size).crop(picture())).all()
    assert (batch.mix_weight == 1).all()
    assert not batch.erase_box.any()
    assert not batch.cutmix_box.any()


def test_small_images_get_every_shift_and_flip(picture, take):
    image = np.asarray(picture(28, 28))
    padded = np.pad(image, ((2, 2), (2, 2), (0, 0)))
    shifts = [padded[y : y + 28, x : x + 28] for y in range(5) for x in range(5)]
    expected = {view.tobytes() for shift in shifts for view in (shift, shift[:, ::-1])}
    augmentation = dataclasses.replace(OFF, crop_padding=2, flip=True)
    (batch,) = take(Copies(image), 1, size=28, augmentation=augmentation, batch_size=600)
    assert {row.tobytes() for row in batch.images} == expected


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.8, 0), (0, 1.0)])
def test_runs_of_64_rows_share_a_mix(picture, take, mixup, cutmix):
    augmentation = dataclasses.replace(OFF, mixup=mixup, cutmix=cutmix)
    (batch,) = take(Copies(picture(8, 8)), 1, size=32, augmentation=augmentation, batch_size=200)
    draws = np.column_stack([batch.mix_weight, batch.cutmix_box])
    assert np.diff(draws, axis=0).any(1).nonzero()[0].tolist() == [63, 127, 191]
    assert (batch.mix_weight < 1).any() == bool(mixup)
    assert batch.cutmix_box.any() == bool(cutmix)
