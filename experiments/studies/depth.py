"""Does weighting the residual branches let a deeper DeiT train better than a tuned plain one?"""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import cait_jax as cait
from cait_jax.model.inspection import BRANCHES
from experiments.studies.scales import Study, main

DEPTHS = (12, 24, 36)
SCHEMES = ("none", "rezero", "skipinit", "fixup", "t_fixup", "scalar", "layerscale")
RATE, DROP = "train.learning_rate", "model.drop_path"


def run(study: Study) -> None:
    tables, trials = [], []
    for depth in DEPTHS:
        shape = {"model.depth": depth, "train.epochs": study.pick(small=1, paper=300)}
        trials.append(tune_baseline(study, shape))
        best = _best(trials[-1])
        # All schemes get the baseline's stochastic depth; only the baseline gets its own rate.
        config = study.config("deit_s", shape | {DROP: best[DROP]})
        config.train.diagnostics = depth == DEPTHS[-1]
        arms: dict[str, dict[str, Any]] = {name: {"model.residual": name} for name in SCHEMES}
        arms = {"none, tuned": {RATE: best[RATE]}} | arms
        grid = {"model.depth": [depth], "scheme": arms}
        tables.append(cait.sweep(config, grid, workdir=study.workdir))

    table = pd.concat(tables, ignore_index=True)
    study.save(pd.concat(trials), "_tuning.csv")
    study.save(table)
    cait.plot_sweep(table, "model.depth", "scheme", study.path(".png"))
    plot_ratios(tables[-1]).savefig(study.path("_ratios.png"))


def tune_baseline(study: Study, shape: dict[str, Any]) -> pd.DataFrame:
    """First the rate and then stochastic depth, on training images that are held out."""
    validation = {"data.eval_split": "holdout", "data.holdout": study.pick(small=0.1, paper=0.02)}
    config = study.config("deit_s", shape | validation)

    def trials(rates: list[float], drops: list[float]) -> pd.DataFrame:
        grid = {"model.depth": [config.model.depth], RATE: rates, DROP: drops}
        return cait.sweep(config, grid, seeds=1, workdir=study.workdir)

    usual = study.pick(small=3e-3, paper=1e-3)
    first, *others = study.pick(small=(0.0, 0.05, 0.2), paper=(0.1, 0.05, 0.2, 0.25))
    by_rate = trials([usual / 4, usual / 2, usual, usual * 2], [first])
    return pd.concat([by_rate, trials([_best(by_rate)[RATE]], others)], ignore_index=True)


def _best(trials: pd.DataFrame) -> pd.Series:
    return trials.loc[trials["eval/loss"].idxmin()]


def plot_ratios(table: pd.DataFrame) -> Figure:
    """By block, each branch's norm over the stream's: the mean and range of the seeds."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for panel, branch in zip(figure.subplots(1, 2, sharey=True), BRANCHES, strict=True):
        for scheme in ("none, tuned", "layerscale"):
            ratios = table[table.scheme == scheme].filter(like=f"branch_ratio/{branch}")
            blocks = range(ratios.shape[1])
            panel.plot(blocks, ratios.mean(), ".-", label=scheme)
            panel.fill_between(blocks, ratios.min(), ratios.max(), alpha=0.2)
        panel.set(title=branch, xlabel="block", ylabel="‖branch‖ / ‖stream‖", yscale="log")
        panel.grid(alpha=0.3)
        panel.legend()
    return figure


if __name__ == "__main__":
    main(run, __file__)
