"""`sweep`: one run for each cell of a grid of settings, and each seed."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd
from etils import epath
from ml_collections import ConfigDict

from cait_jax import console, hosts, storage
from cait_jax.data.split import digest
from cait_jax.errors import require
from cait_jax.history import Row
from cait_jax.model import cost
from cait_jax.model.parameters import count_params
from cait_jax.training.config_files import changed_settings, freeze, overridden
from cait_jax.training.loop import DivergedError
from cait_jax.training.plan import check, new_model
from cait_jax.training.run import train

MAX_RUNS = 10_000

Overrides = Mapping[str, Any]
# A setting with its values; or any title, with named arms that each override several settings.
Grid = Mapping[str, Iterable[Any] | Mapping[str, Overrides]]


class _Cell(NamedTuple):
    labels: dict[str, Any]
    config: ConfigDict


def sweep(
    config: ConfigDict,
    grid: Grid,
    *,
    seeds: int | Iterable[int] = 3,
    workdir: storage.PathLike | None = None,
) -> pd.DataFrame:
    """Trains every combination in `grid` with every seed, and gives a row for each run.

    The arms of a seed see the same batches, unless they change the data or the batch size.
    With a `workdir`, finished runs are skipped and an interrupted one resumes.
    """
    require("seed" not in grid, "Give the seeds as `seeds=`, not in the grid.")
    cells = _cells(config, {**grid, "seed": range(seeds) if isinstance(seeds, int) else seeds})
    rows = []
    for number, cell in enumerate(cells, 1):
        title = ", ".join(f"{axis}={label}" for axis, label in cell.labels.items())
        console.say(f"Run {number} of {len(cells)}: {title}")
        folder = None if workdir is None else storage.absolute(workdir) / _folder_name(cell.config)
        rows.append(cell.labels | _result(cell.config, folder))
    return pd.DataFrame(rows)


def _cells(config: ConfigDict, grid: Grid) -> list[_Cell]:
    """All are checked here, so that a mistake in the last does not wait for the others to train."""
    freeze(config)
    axes = [_arms(axis, values) for axis, values in grid.items()]
    runs = math.prod(map(len, axes))
    require(runs <= MAX_RUNS, f"The grid has {runs:,} runs; the limit is {MAX_RUNS:,}. Split it.")
    cells = []
    for arms in itertools.product(*axes):
        labels = {axis: label for axis, (label, _) in zip(grid, arms, strict=True)}
        overrides = {setting: value for _, arm in arms for setting, value in arm.items()}
        cells.append(_Cell(labels, overridden(config, overrides)))
        check(freeze(cells[-1].config))
    return cells


def _arms(axis: str, values: Any) -> list[tuple[Any, Overrides]]:
    arms: list[tuple[Any, Overrides]] = []
    if isinstance(values, Mapping):
        arms = list(values.items())
    elif isinstance(values, Iterable) and not isinstance(values, str):
        arms = [(value, {axis: value}) for value in itertools.islice(values, MAX_RUNS + 1)]
    require(
        arms and all(isinstance(overrides, Mapping) for _, overrides in arms),
        f"{axis} is {values!r} in the sweep. Give a list of values, or named arms such as "
        "{'deep': {'model.depth': 36}}.",
    )
    require(
        len(set(map(repr, arms))) == len(arms),
        f"{axis} has a value twice in {values!r}. Remove one.",
    )
    return arms


def _folder_name(config: ConfigDict) -> str:
    """It follows from the settings and the scheme, so editing either starts a new run."""
    settings = freeze(config)
    scheme = None if settings.init_from else new_model(settings).describe_scheme()
    name = re.sub(r"\W", "_", settings.name)
    return f"{name}-{digest(changed_settings(settings), scheme)}-seed{settings.seed}"


def _result(config: ConfigDict, workdir: epath.Path | None) -> Row:
    diverged = {"diverged": True, "eval/top1": math.nan, "eval/loss": math.nan}
    note = workdir / "diverged.txt" if workdir else None
    if note and note.exists():
        console.say(note.read_text())
        return diverged
    try:
        run = train(config, workdir)
    except DivergedError as error:
        console.say(str(error))
        with hosts.together():
            if note and hosts.is_leader():
                storage.write(note, str(error).encode())
        return diverged
    return {
        "diverged": False,
        "parameters": count_params(run.model.params),
        "flops": 2 * cost.multiply_adds(run.model.config),
    } | run.metrics
