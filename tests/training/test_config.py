import re
from pathlib import Path

import pytest

import cait_jax as cait
from cait_jax.data import Augmentation
from cait_jax.model.config import VARIANTS, ModelConfig
from cait_jax.training.config_files import freeze
from tests.helpers import run_config

CONFIGS = Path(__file__).parents[2] / "configs"


def model_of(name, overrides=None):
    return ModelConfig(**freeze(cait.get_config(name, overrides or {})).model)


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("*.py")), ids=lambda file: file.stem)
def test_each_shipped_config_is_what_it_says(file):
    assert freeze(cait.get_config(file)) == freeze(cait.get_config(file.stem))
    if file.stem in VARIANTS:
        assert model_of(file) == VARIANTS[file.stem]
    if stated := re.search(r"Follows the depth: (\S+) at (\d+)", file.read_text()):
        assert (model_of(file).gamma_start, model_of(file).depth) == (
            float(stated[1]),
            int(stated[2]),
        )


def test_layerscale_follows_the_depth_unless_set():
    starts = [model_of("cait_s24", {"model.depth": d}).gamma_start for d in (18, 19, 24, 25)]
    assert starts == [0.1, 1e-5, 1e-5, 1e-6]
    assert model_of("cait_s24", {"model.depth": 36, "model.layerscale_init": "0"}).gamma_start == 0


def test_s24_is_the_papers_recipe():
    config = freeze(cait.get_config("cait_s24"))
    assert (config.data.source, config.data.exif) == ("tfds:imagenet2012", False)
    assert (config.train.batch_size, config.train.epochs) == (1024, 400)
    assert (config.train.weight_decay, config.train.clip_norm) == (0.05, None)
    assert config.augment == Augmentation()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.batchsize": 8}, "Did you mean 'train.batch_size'"),
        ({"train.steps": "many"}, "whole number"),
        ({"train.steps": 0}, "at least 1"),
        ({"train.learning_rate": "nan"}, "learning_rate is nan"),
        ({"train.batch_size": 12}, "cannot be split across 8 devices.*16"),
        ({"train.microbatch_size": 3}, "must divide"),
        ({"mesh.fsdp": 3}, "must divide the number of devices"),
        ({"model.heads": 3}, "multiple of model.heads"),
        ({"model.patch_size": 5}, "multiple of model.patch_size"),
        ({"model.residual": "resero"}, "Did you mean 'rezero'"),
        ({"model.attention": "mosaic_gpu"}, "mosaic_gpu"),
        ({"precision": "float16"}, "bfloat16"),
        ({"distill.token": "late"}, "needs a teacher"),
        ({"data.source": "/no/such/folder"}, "/no/such/folder"),
        ({"init_from": "/no/such/model"}, "no model at"),
    ],
)
def test_bad_settings_stop_before_anything_is_written(overrides, message, tmp_path):
    with pytest.raises(cait.CaitError, match=message):
        cait.train(run_config(overrides), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_faulty_config_file_is_named_with_its_line(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config():\n    return oops\n")
    with pytest.raises(cait.CaitError, match=r"mine\.py, line 2: NameError"):
        cait.get_config(tmp_path / "mine.py")
