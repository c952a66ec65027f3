"""Each scheme, token design and kind of distillation learns through the command line."""

import numpy as np
import pytest

import cait_jax as cait
from cait_jax.cli import main
from cait_jax.data import Preprocessing
from cait_jax.training.teacher import load_teacher
from tests.helpers import (
    assert_close,
    logged,
    random_images,
    random_model,
    run_config,
    run_flags,
    write_folder,
)

LONGER = {"train.steps": 150, "train.log_every": 150, "train.eval_every": 150, "model.width": 32}
LONGER |= {"train.warmup_epochs": 0.1, "augment.crop_padding": 0}
INSERT = {"model.class_token": "insert"}
DESIGNS = [
    {"model.residual": "none", "model.talking_heads": False, "distill.token": "early"} | INSERT,
    {"model.residual": "scalar", "model.class_token_layer": 1, "distill.token": "late"} | INSERT,
    {"model.residual": "rezero", "model.class_token": "average", "distill.token": "none"},
    {"model.residual": "skipinit", "distill.token": "late", "distill.loss": "soft"},
    {"model.residual": "fixup", "model.class_attention_depth": 1},
    {"model.residual": "fixup", "model.norm": "none", "train.steps": 450},  # A slow starter.
    {"model.residual": "t_fixup", "distill.token": "early", "train.diagnostics": True},
    {"model.residual": "small_init", "train.last_layer_rate": 0.5, "model.remat": True},
]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A plain CaiT with LayerScale, at another image size than its students."""
    workdir = tmp_path_factory.mktemp("teacher")
    cait.train(run_config(LONGER | {"model.image_size": 20, "model.patch_size": 10}), workdir)
    assert logged(workdir)[-1]["eval/top1"] > 0.4
    return workdir


@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design["model.residual"])
def test_learns_and_reloads(design, teacher, tmp_path, monkeypatch):
    runs, train = [], cait.train
    monkeypatch.setattr(cait, "train", lambda *a: runs.append(train(*a)), raising=False)
    monkeypatch.setattr("cait_jax.cli.startup.configure_process", lambda: None)
    taught = {"distill.teacher": teacher} if "distill.token" in design else {}
    assert main([*run_flags(LONGER | design | taught), f"--workdir={tmp_path}"]) == 0
    assert logged(tmp_path)[-1]["eval/top1"] > 0.3  # Chance is 0.1.
    images = random_images(size=28)
    assert_close(cait.load(tmp_path, precision="float32")(images), runs[0].model(images), 0)
    assert ("branch_ratio/mlp_03" in logged(tmp_path)[-1]) == ("train.diagnostics" in design)


def test_the_teacher_gets_its_own_normalisation_and_the_datas_class_order(tmp_path):
    model = random_model(("b", "c", "a"))
    model = model.replace(preprocessing=Preprocessing(12, mean=(0.5,) * 3, std=(0.5,) * 3))
    model.save(tmp_path)
    teacher, params = load_teacher(tmp_path, ("a", "b", "c"), "float32")
    pixels, student = np.random.default_rng(0).integers(0, 256, (2, 12, 12, 3)), Preprocessing(12)
    expected = model(model.preprocessing.normalize(pixels))[:, np.array([2, 0, 1])]
    assert_close(teacher.logits(params, student.normalize(pixels), student), expected, 1e-4)
    for classes, message in (
        (("a", "b"), "has 3 classes and the data has 2"),
        (("a", "b", "x"), "'x'"),
    ):
        with pytest.raises(cait.CaitError, match=message):
            load_teacher(tmp_path, classes, "float32")


def test_fine_tuning_a_frozen_backbone_on_thirty_images(teacher, tmp_path):
    photos = write_folder(tmp_path / "photos", {"red": 10, "green": 10, "blue": 10})
    settings = {"init_from": teacher, "data.source": photos, "model.image_size": 30}
    frozen = {"train.freeze_backbone": True, "train.learning_rate": 0.05}
    run = cait.train(cait.get_config("finetune", settings | frozen))
    assert (run.history[0]["step"], run.history[0]["eval/count"]) == (0, 3)
    assert run.model.class_names == ("blue", "green", "red")
    assert cait.evaluate(run.model, photos)["count"] == 3  # Never the training images.
    assert run.metrics["eval/loss"] < run.history[0]["eval/loss"]
    assert_close(run.model.params["blocks"], cait.load(teacher).params["blocks"], 0)
    with pytest.raises(cait.CaitError, match=r"model\.depth is 5, but .* has 2"):
        cait.train(cait.get_config("finetune", settings | {"model.depth": 5}))


def test_fine_tuning_with_a_teacher_keeps_the_head_and_adds_a_token(teacher):
    settings = {"init_from": teacher, "distill.teacher": teacher, "distill.token": "late"}
    run = cait.train(cait.get_config("finetune", settings | {"train.steps": 2}))
    assert run.history[0]["eval/top1"] == pytest.approx(logged(teacher)[-1]["eval/top1"], abs=0.03)
    assert "distillation_head" in run.model.params
