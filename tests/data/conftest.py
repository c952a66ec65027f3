import numpy as np
import pytest
from PIL import Image

from cait_jax import data


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def picture():
    """Makes a smooth, lopsided colour picture, so that a wrong turn or channel shows."""

    def make(width=96, height=64, seed=0, detail=4):
        coarse = np.random.default_rng(seed).integers(20, 236, (detail, detail, 3), np.uint8)
        return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)

    return make


@pytest.fixture
def make_folder(tmp_path, picture):
    """Makes a folder from `{"train/cat": 3, ...}`; every image is different."""

    def make(counts, name="photos"):
        seed = 0
        for folder, count in counts.items():
            (tmp_path / name / folder).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                seed += 1
                picture(seed=seed).save(tmp_path / name / folder / f"{number}.jpg")
        return tmp_path / name

    return make


@pytest.fixture(scope="session")
def take():
    """Takes the first few training batches."""

    def first(split, steps, *, size=40, augmentation=None, seed=0, workers=0, **options):
        settings = data.Preprocessing(size), augmentation or data.Augmentation()
        with data.train_batches(split, *settings, seed=seed, workers=workers, **options) as batches:
            return [next(batches) for _ in range(steps)]

    return first
