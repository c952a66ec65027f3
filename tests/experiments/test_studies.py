"""Each study builds every run at the paper's scale, where training is replaced by its plan."""

import functools
import importlib
from types import SimpleNamespace

import pandas as pd
import pytest

from cait_jax import data
from cait_jax.model.parameters import param_shapes
from cait_jax.training.config_files import freeze
from cait_jax.training.plan import check, make_plan
from experiments.studies.scales import Study
from tests.conftest import ROOT

RUNS = {"depth": 72, "class_token": 42, "distillation": 12, "layerscale": 39}
SIZES = {"tfds:imagenet2012": (1000, 1_281_167), "tfds:fashion_mnist": (10, 60_000)}
shapes = functools.cache(param_shapes)


def plan_only(config, workdir):
    settings = freeze(config)
    classes, images = SIZES[settings.data.source]
    names = data.imagenet_class_names()[:classes]
    plan, _ = make_plan(settings, check(settings), names, images, 15 * 2**30)
    metrics = dict.fromkeys(("train/loss", "eval/loss", "eval/top1"), plan.learning_rate)
    if settings.train.diagnostics:
        metrics |= {"branch_ratio/attention_00": 1, "branch_ratio/mlp_00": 1}
    model = SimpleNamespace(config=plan.model, params=shapes(plan.model))
    return SimpleNamespace(model=model, metrics=metrics)


@pytest.mark.parametrize("name", RUNS)
def test_the_paper_scale_builds(name, tmp_path, monkeypatch):
    monkeypatch.setattr("cait_jax.sweeps.train", plan_only)
    monkeypatch.setattr("cait_jax.training.plan.load_teacher", lambda *_: (None, None))
    study = Study(name, "paper", tmp_path / "runs", tmp_path)
    importlib.import_module(f"experiments.studies.{name}").run(study)
    table = pd.read_csv(tmp_path / f"{name}_paper.csv")
    assert len(table) == RUNS[name]
    assert table.parameters.min() > 21e6  # None is smaller than DeiT-S without its token.
    assert (tmp_path / f"{name}_paper.png").exists()


@pytest.mark.parametrize("name", RUNS)
def test_the_committed_results_have_three_seeds_of_every_arm(name):
    table = pd.read_csv(ROOT / f"experiments/results/{name}.csv")
    arms = table.groupby(list(table.loc[:, :"seed"])[:-1])
    assert arms.seed.nunique().min() >= 3
    assert (table["eval/top1"].isna() == table.diverged).all()
