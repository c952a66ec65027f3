"""A workdir's `config.json`, and the rule for when a run may go on from it."""

import dataclasses
import os
from typing import Any

from etils import epath

from cait_jax import hosts, storage
from cait_jax.data import Split
from cait_jax.errors import require
from cait_jax.training.config_files import flatten_settings
from cait_jax.training.plan import Plan

FORMAT = "cait-jax run"
FORMAT_VERSION = 1

# Changing these leaves the result as it is, up to rounding. The data's location may change
# because `dataset` says what is in it.
_HARMLESS = (
    *("name", "mesh.", "model.attention", "model.remat", "train.microbatch_size"),
    *("data.source", "data.data_dir", "data.workers", "data.train_split", "data.eval_split"),
    *("train.log_every", "train.eval_every", "train.checkpoint_", "train.keep_checkpoints"),
    *("train.diagnostics", "train.profile_", "train.extend", "train.epochs", "train.min_steps"),
)

Record = dict[str, Any]


def describe_run(plan: Plan, train: Split, evaluation: Split) -> Record:
    """The config with its automatic values filled in, and what the data holds."""
    record = dataclasses.asdict(plan.config)
    record["model"] = plan.model.settings()
    del record["model"]["precision"]
    record["distill"]["token"] = record["model"].pop("distillation_token")
    record["train"] |= {"steps": plan.steps, "learning_rate": plan.learning_rate}
    if os.path.isdir(source := plan.config.data.source) and source != "sample":
        record["data"]["source"] = os.path.abspath(source)  # For `eval`, from anywhere.
    record["dataset"] = {
        name: f"{len(split)} images, fingerprint {split.fingerprint}"
        for name, split in (("train", train), ("eval", evaluation))
    }
    record["scheme"] = plan.model.describe_scheme()
    record["teacher_weights"] = plan.teacher and plan.teacher.fingerprint
    return {"format": FORMAT, "format_version": FORMAT_VERSION} | record


def require_same_on_all_hosts(record: Record) -> None:
    first, *others = hosts.gather(record)
    for index, other in enumerate(others, 1):
        # Hosts must also evaluate and save at the same steps, so little is harmless here.
        changes = _differences(first, other, ("data.source", "data.data_dir", "data.workers"))
        require(
            not changes,
            f"Process {index} was started with other settings or data than process 0:"
            f"{_listing(changes)}\nRun the same command on every host.",
        )


def require_resumable(record: Record, workdir: epath.Path) -> None:
    path = workdir / "config.json"
    saved = storage.read_json(path)
    storage.require_version(saved, FORMAT_VERSION, path)
    changes = _differences(saved, record, _HARMLESS)
    remedy = "Use the old values to resume it, or another --workdir to start a new run."
    if record["train"]["steps"] > saved["train"]["steps"]:
        if record["train"]["extend"]:
            del changes["train.steps"]
        elif len(changes) == 1:
            remedy += " To make it longer, add --config.train.extend=True."
    require(
        not changes,
        f"{workdir} holds a run with other settings or data:{_listing(changes)}\n{remedy}",
    )


def require_no_stranger(workdir: epath.Path) -> None:
    path = workdir / "config.json"
    require(
        not path.exists() or storage.read_json(path).get("format") == FORMAT,
        f"{workdir} holds a config.json that is not a run's. Choose another --workdir.",
    )


def _differences(old: Record, new: Record, ignored: tuple[str, ...]) -> dict[str, tuple[Any, Any]]:
    """A setting that `old` lacks is newer than that run, and its default changes nothing."""
    before, after = flatten_settings(old), flatten_settings(new)
    return {
        key: (value, after.get(key))
        for key, value in before.items()
        if value != after.get(key) and not key.startswith(ignored)
    }


def _listing(changes: dict[str, tuple[Any, Any]]) -> str:
    return "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in changes.items())
