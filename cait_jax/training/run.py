"""`train`: from a config to a finished run, by way of any number of interruptions."""

import dataclasses
import shutil
import tempfile
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from cait_jax import console, data, hosts, sharding, storage
from cait_jax.classifier import Classifier, from_weights
from cait_jax.errors import CaitError, require
from cait_jax.history import HISTORY_FILE, Row, read_history
from cait_jax.model import cost
from cait_jax.model.parameters import count_params, param_shapes
from cait_jax.plotting import plot_history
from cait_jax.training import record
from cait_jax.training.config_files import freeze
from cait_jax.training.lock import locked
from cait_jax.training.plan import Given, Plan, check, make_plan
from cait_jax.weights import native
from cait_jax.weights.checkpoint import finished_checkpoints


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """A finished run. `history` has the rows of `metrics.jsonl`."""

    model: Classifier
    history: list[Row]
    workdir: epath.Path | None

    @property
    def metrics(self) -> Row:
        """The last value of each metric."""
        return {key: value for row in self.history for key, value in row.items()}

    def __repr__(self) -> str:
        last = self.metrics
        return (
            f"Run({last.get('step')} steps; top-1 {last.get('eval/top1', 0):.2%} "
            f"on {last.get('eval/count')} images; {self.model})"
        )

    def _repr_png_(self) -> Any:
        figure = plot_history(self)
        figure.suptitle(f"top-1 {self.metrics['eval/top1']:.2%}: {self.model.config.summary()}")
        return figure._repr_png_()  # type: ignore[attr-defined]


def train(config: ConfigDict, workdir: storage.PathLike | None = None) -> Run:
    """Trains, or resumes the run in `workdir`.

    Without a workdir nothing stays on disk, unless the run is cut short: then its checkpoints
    are kept in a temporary folder, which the exception names.
    """
    with hosts.together():
        settings = freeze(config)
        mesh = check(settings)
        splits = data.open_splits(settings.data)
        plan, given = make_plan(
            settings, mesh, splits[0].class_names, len(splits[0]), cost.device_bytes()
        )
    plan = dataclasses.replace(plan, fingerprint=splits[0].fingerprint)
    description = record.describe_run(plan, *splits)
    record.require_same_on_all_hosts(description)

    folder = storage.absolute(tempfile.mkdtemp(prefix="cait-") if workdir is None else workdir)
    try:
        with locked(folder):
            weights = _finished_model(plan, description, folder) or _train(
                plan, given, splits, description, folder, keep=workdir is not None
            )
            history = hosts.gather(read_history(folder / HISTORY_FILE) if hosts.is_leader() else [])
    except BaseException:
        if workdir is None and not finished_checkpoints(folder / "checkpoints"):
            shutil.rmtree(folder)
        raise
    if workdir is None:
        shutil.rmtree(folder)
    return Run(from_weights(weights), history[0], None if workdir is None else folder)


def _finished_model(
    plan: Plan, description: record.Record, workdir: epath.Path
) -> native.Weights | None:
    """Refuses a workdir that holds another run. One with nothing to lose is started afresh."""
    with hosts.together():
        record.require_no_stranger(workdir)
        model = workdir / "model" / "config.json"
        if model.exists() or finished_checkpoints(workdir / "checkpoints"):
            record.require_resumable(description, workdir)
        weights = None
        if model.exists() and storage.read_json(model).get("step") == plan.steps:
            try:
                weights = plan.weights(native.load(model.parent).params)
            except CaitError as error:
                console.say(f"{error} Taking the model from the last checkpoint instead.")
            else:
                console.say(f"The run in {workdir} has finished. Its model is {model.parent}.")
    return weights


def _train(
    plan: Plan,
    given: Given,
    splits: tuple[data.Split, data.Split],
    description: record.Record,
    workdir: epath.Path,
    *,
    keep: bool,
) -> native.Weights:
    from cait_jax.training.loop import Loop  # Orbax and TensorBoard are slow to import.

    console.say(introduce(plan))
    console.say(f"{len(splits[0]):,} training and {len(splits[1]):,} evaluation images")
    loop = Loop(plan, given, splits, workdir, keep_files=keep)
    require(
        loop.step or not (workdir / "model" / "config.json").exists(),
        f"{workdir} has a model but no checkpoint to go on from. "
        f"Start a new workdir with --config.init_from={workdir}.",
    )
    if loop.step:
        console.say(f"Resuming from step {loop.step}.")
    with hosts.together():
        if hosts.is_leader():
            storage.write_json(workdir / "config.json", description)
    if loop.step < plan.steps:
        loop.run()
    if not keep:
        return plan.weights(sharding.to_host(loop.state.params, plan.mesh))

    with hosts.together():
        if hosts.is_leader():
            plot_history(loop.logbook.rows, workdir / "curves.png")
    if loop.state.ema is not None:
        loop.save_model("model_ema", loop.state.ema)
    weights = loop.save_model("model", loop.state.params)  # Last, for it marks the run as finished.
    console.say(f"Finished. The model is {workdir / 'model'}, and curves.png is beside it.")
    return weights


def introduce(plan: Plan) -> str:
    model, device, devices = plan.model, jax.local_devices()[0], plan.mesh.size
    return (
        f"{count_params(param_shapes(model)):,} parameters: {model.summary()}, "
        f"{model.num_classes} classes\n"
        f"{plan.steps:,} steps of {plan.config.train.batch_size} images on {devices} x "
        f"{device.device_kind}, {plan.microbatch_size} at a time on each, in {model.dtype} "
        f"with {cost.attention_implementation(model)} attention"
    )
