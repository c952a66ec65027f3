"""Small models, configs and folders for the tests."""

import json
from pathlib import Path

import jax
import numpy as np
from PIL import Image

import cait_jax as cait
from cait_jax.classifier import from_weights
from cait_jax.data import Preprocessing
from cait_jax.model.config import ModelConfig
from cait_jax.model.parameters import flatten, param_shapes, unflatten
from cait_jax.weights.native import Weights, numbered_classes

FIXTURES = Path(__file__).parent / "fixtures"
TINY = {"depth": 3, "width": 24, "heads": 4, "patch_size": 4, "image_size": 12, "num_classes": 7}
TINY_RUN = {
    "precision": "float32",
    "model.depth": 2,
    "model.width": 16,
    "model.heads": 2,
    "model.mlp_ratio": 4,
    "model.patch_size": 14,
    "augment.label_smoothing": 0.1,
    "train.learning_rate": 3e-3,
    "train.clip_norm": None,
    "train.batch_size": 32,
    "train.steps": 12,
    "train.log_every": 4,
    "train.eval_every": 6,
}


def tiny_config(**settings):
    return ModelConfig(**TINY | {"precision": "float32"} | settings)


def random_model(class_names=None, seed=0, **settings):
    """Every parameter is random and γ is near 1, so that no mistake in a block can hide."""
    config = tiny_config(**settings | ({"num_classes": len(class_names)} if class_names else {}))
    random = np.random.default_rng(seed)
    params = {
        path: np.float32(
            ("gamma" in path or "scale" in path) + 0.2 * random.normal(size=leaf.shape)
        )
        for path, leaf in flatten(param_shapes(config)).items()
    }
    names = tuple(class_names or numbered_classes(config.num_classes))
    return from_weights(Weights(config, unflatten(params), names, Preprocessing(config.image_size)))


def random_images(count=3, size=12):
    return np.random.default_rng(1).standard_normal((count, size, size, 3), np.float32)


def run_config(overrides=None):
    return cait.get_config("quickstart", TINY_RUN | (overrides or {}))


def run_flags(overrides=None):
    settings = TINY_RUN | (overrides or {})
    return ["--config=quickstart", *(f"--config.{k}={v}" for k, v in settings.items())]


def write_folder(folder, counts, size=(20, 16)):
    """A subfolder of noisy pictures for each class, each class in a shade of its own."""
    random = np.random.default_rng(0)
    for index, (name, count) in enumerate(counts.items()):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = random.integers(0, 100, (*size, 3), np.uint8)
            pixels[..., index % 3] += 150
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def logged(workdir):
    """The rows of the log, without the figures that depend on the clock."""
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    clocked = ("train/images_per_second", "train/input_wait")
    return [{k: v for k, v in row.items() if k not in clocked} for row in rows]


def checksums(workdir, step):
    metadata = json.loads((workdir / f"checkpoints/{step}/_CHECKPOINT_METADATA").read_text())
    return metadata["custom_metadata"]["checksums"]


def assert_close(actual, expected, tolerance):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=tolerance), actual, expected
    )
