import numpy as np
import pandas as pd
import pytest

import cait_jax as cait
from cait_jax import data, sweeps
from tests.helpers import run_config

SHORT = {"train.steps": 4, "train.eval_every": 4}
GRID = {"arm": {"sane": {}, "wild": {"train.learning_rate": 1e30, "train.warmup_epochs": 0}}}


def test_rows_are_runs_and_a_second_sweep_trains_nothing(tmp_path, monkeypatch):
    config = run_config(SHORT)
    table = cait.sweep(config, GRID, seeds=(0, 5), workdir=tmp_path)
    assert table[["arm", "seed", "diverged"]].values.tolist() == [
        ["sane", 0, False],
        ["sane", 5, False],
        ["wild", 0, True],
        ["wild", 5, True],
    ]
    alone = cait.train(run_config(SHORT | {"seed": 5}))
    assert table["eval/loss"][1] == alone.metrics["eval/loss"] != table["eval/loss"][0]
    assert table["eval/top1"][2:].isna().all()
    assert config == run_config(SHORT)

    monkeypatch.setattr("cait_jax.training.loop.Loop", None)
    pd.testing.assert_frame_equal(cait.sweep(config, GRID, seeds=(0, 5), workdir=tmp_path), table)


def test_the_arms_of_a_seed_see_the_same_batches(monkeypatch):
    seen, finish = [], data.train_batches

    def record(*arguments, **settings):
        with finish(*arguments, **settings) as batches:
            seen.append(next(batches).images.tobytes())
        raise sweeps.DivergedError("That is enough.")

    monkeypatch.setattr(data, "train_batches", record)
    cait.sweep(run_config(), {"train.learning_rate": [0.1, 0.2]}, seeds=2)
    assert seen[0] == seen[2] != seen[1] == seen[3]


def test_a_redefined_scheme_never_meets_a_stale_run(tmp_path, monkeypatch):
    losses = []
    for gain in (1.0, 0.0):
        scheme = cait.Scheme(gains=lambda _, gain=gain: {"mlp_out": gain})
        monkeypatch.setitem(cait.SCHEMES, "mine", scheme)
        table = cait.sweep(
            run_config(SHORT), {"model.residual": ["mine"]}, seeds=1, workdir=tmp_path
        )
        losses.append(table["eval/loss"][0])
        if gain:
            (first,) = tmp_path.iterdir()
    assert losses[0] != losses[1]
    with pytest.raises(cait.CaitError, match=r"mlp_out 1.* -> .*mlp_out 0"):
        cait.train(run_config(SHORT | {"model.residual": "mine"}), first)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"model.dept": [1]}, "Did you mean 'model.depth'"),
        ({"model.depth": [2, 0]}, "model.depth is 0"),
        ({"model.depth": 2}, "Give a list"),
        ({"model.residual": "none"}, "Give a list"),
        ({"model.depth": []}, "Give a list"),
        ({"model.depth": [2, 2]}, "twice"),
        ({"arm": {"deep": 36}}, "named arms"),
        ({"seed": [1]}, "seeds="),
        ({"model.depth": range(1, 200), "model.width": range(200)}, "the limit is 10,000"),
    ],
)
def test_a_mistake_is_refused_before_any_training(grid, message, monkeypatch):
    monkeypatch.setattr(sweeps, "train", None)
    with pytest.raises(cait.CaitError, match=message):
        cait.sweep(run_config(), grid)


def test_the_plot_has_means_spreads_and_lost_runs_and_labels_stay_text(tmp_path):
    scores = [0.5, 0.7, np.nan, 0.1]
    table = pd.DataFrame(
        {
            "a": [r"$\no{$"] * 2 + ["b"] * 2,
            "by": r"_$\no}$",
            "seed": [0, 1] * 2,
            "eval/top1": scores,
        }
    ).assign(diverged=np.isnan(scores))
    figure = cait.plot_sweep(table, "a", "by", tmp_path / "plot.png", floor=0.3)
    means, _, (bars,) = figure.axes[0].containers[0]
    np.testing.assert_allclose(means.get_xydata()[:, 1], [0.6, 0.1])
    np.testing.assert_allclose(bars.get_segments()[0][:, 1], 0.6 + 0.02**0.5 * np.array([-1, 1]))
    marks = {line.get_marker(): line.get_xdata().tolist() for line in figure.axes[0].lines}
    assert marks["x"] == marks["v"] == [1]
    assert figure.legends[0].get_texts()[0].get_text() == r"_$\no}$"
    with pytest.raises(cait.CaitError, match="differ in more than their seed"):
        cait.plot_sweep(table, "by")
