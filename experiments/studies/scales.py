"""What the studies share: their two scales, their command line, and where results go."""

import argparse
import dataclasses
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from etils import epath
from ml_collections import ConfigDict

import cait_jax as cait
from cait_jax.cli import ask_for_huge_pages
from cait_jax.cli.program import run_program, take_overrides
from cait_jax.cli.startup import join_hosts

# Turns an ImageNet config into one pass over Fashion-MNIST, in under a minute on one core.
SMALL = {
    "data.source": "tfds:fashion_mnist",
    "model.image_size": 28,
    "model.patch_size": 7,
    "model.width": 48,
    "model.heads": 3,
    "model.mlp_ratio": 2,
    "model.drop_path": 0.0,
    "augment.crop_padding": 0,
    "augment.flip": False,
    "augment.randaugment_ops": 0,
    "augment.erase_probability": 0.0,
    "augment.mixup": 0.0,
    "augment.cutmix": 0.0,
    "augment.repeats": 1,
    "train.batch_size": 64,
    "train.epochs": 1,
    "train.warmup_epochs": 0.2,
    "train.learning_rate": 3e-3,
    "train.ema_decay": None,
    "train.eval_every": 10**9,  # Only at the end.
}
_REPORTED = ("parameters", "flops", "train/loss", "eval/loss", "eval/top1")


@dataclasses.dataclass(frozen=True)
class Study:
    name: str
    scale: Literal["small", "paper"]
    workdir: epath.Path
    results: Path
    flags: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def pick(self, *, small: Any, paper: Any) -> Any:
        return small if self.scale == "small" else paper

    def config(self, name: str, overrides: Mapping[str, Any] = {}) -> ConfigDict:
        """A shipped config at this scale. γ's start follows the depth unless it is overridden."""
        scaled = {"model.layerscale_init": None} | self.pick(small=SMALL, paper={})
        return cait.get_config(name, {**scaled, **overrides, **self.flags})

    def path(self, ending: str) -> Path:
        return self.results / f"{self.name}{self.pick(small='', paper='_paper')}{ending}"

    def save(self, table: pd.DataFrame, ending: str = ".csv") -> None:
        """Writes each run's settings, seed and scores."""
        columns = [*table.loc[:, :"diverged"], *_REPORTED]
        self.results.mkdir(parents=True, exist_ok=True)
        table[columns].to_csv(self.path(ending), index=False, float_format="%.10g")


def main(run: Callable[[Study], None], file: str) -> None:
    name, results = Path(file).stem, Path(__file__).parents[1] / "results"
    parser = argparse.ArgumentParser(f"python -m experiments.studies.{name}")
    parser.add_argument("scale", choices=("small", "paper"))
    parser.add_argument("--workdir", type=epath.Path, default="runs/studies")
    parser.add_argument("--results", type=Path, default=results)
    parser.epilog = "A flag such as --config.data.source=FOLDER changes every run."
    arguments = sys.argv[1:]
    flags = take_overrides(arguments)
    given = parser.parse_args(arguments)
    ask_for_huge_pages()

    def program() -> None:
        join_hosts()
        run(Study(name, given.scale, given.workdir / name, given.results, flags))

    raise SystemExit(run_program(program))
