import dataclasses
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

from cait_jax.data import Augmentation, DataConfig, Preprocessing
from cait_jax.errors import CaitError


@pytest.mark.parametrize(
    ("shape", "ratio", "resized", "corner"),
    [
        ((500, 375), 1.0, (298, 224), (37, 0)),
        ((333, 500), 0.9, (248, 372), (12, 74)),
        ((100, 102), 1.0, (224, 228), (0, 2)),
        ((229, 224), 1.0, (229, 224), (2, 0)),  # 2.5 rounds to even, as in torchvision
    ],
)
def test_crop_resizes_the_short_side_and_takes_the_centre(picture, shape, ratio, resized, corner):
    image = picture(*shape, detail=60)
    expected = np.asarray(image.resize(resized, Image.Resampling.BICUBIC))
    left, top = corner
    crop = Preprocessing(224, ratio).crop(image)
    np.testing.assert_array_equal(crop, expected[top : top + 224, left : left + 224])


@pytest.mark.parametrize("ratio", [1.0, 0.875])
def test_every_kind_of_input_gives_the_same_crop(picture, tmp_path, ratio):
    image, path = picture(32, 32), tmp_path / "a.png"
    image.save(path)
    crop = Preprocessing(32, ratio).crop
    for source in (path, str(path), path.read_bytes(), np.asarray(image), Image.open(path)):
        np.testing.assert_array_equal(crop(source), crop(image), strict=True)


def test_a_sliver_is_refused_rather_than_enlarged_without_limit():
    with pytest.raises(CaitError, match="too thin"):
        Preprocessing(224).crop(np.zeros((1, 50_000), np.uint8))


@pytest.mark.parametrize("shape", [(3,), (2, 2, 3), (2, 1, 2, 2, 3)])
def test_normalize_works_at_any_rank_in_numpy_and_jax(shape):
    normalize = Preprocessing(2).normalize
    pixels = np.broadcast_to(np.array([0, 51, 255], np.uint8), shape)
    expected = np.broadcast_to([-0.485 / 0.229, -0.256 / 0.224, 0.594 / 0.225], shape)
    for result in (normalize(pixels), jax.jit(normalize)(pixels)):
        assert result.dtype == np.float32
        np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_preprocessing_survives_json():
    original = Preprocessing(384, 0.9, exif=False)
    assert {Preprocessing(**json.loads(json.dumps(dataclasses.asdict(original))))} == {original}


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Preprocessing(0), "image size"),
        (lambda: Preprocessing(8, crop_ratio=1.5), "crop ratio"),
        (lambda: Preprocessing(8, std=(1, 0, 1)), "std"),
        (lambda: Preprocessing(8, interpolation="spline"), "spline"),
        (lambda: DataConfig(source=""), "data.source"),
        (lambda: DataConfig(holdout=1), "data.holdout"),
        (lambda: DataConfig(workers=-1), "data.workers"),
        (lambda: Augmentation(repeats=0), "augment.repeats"),
        (lambda: Augmentation(mixup=float("nan")), "augment.mixup"),
        (lambda: Augmentation(randaugment_magnitude=11), "augment.randaugment_magnitude"),
    ],
)
def test_impossible_settings_are_named(make, named):
    with pytest.raises(CaitError, match=named):
        make()


def test_importing_is_light():
    script = """
import sys, cait_jax.data
heavy = {"jax", "tensorflow", "tensorflow_datasets", "torch", "matplotlib", "grain", "cv2"}
print(sorted(heavy & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
