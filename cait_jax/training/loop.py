"""The training loop: step, measure, save, and stop cleanly when told to."""

import contextlib
import dataclasses
import logging
import signal
import time

import jax
import numpy as np
from etils import epath

from cait_jax import console, data, hosts, sharding
from cait_jax.classifier import from_weights
from cait_jax.errors import CaitError
from cait_jax.evaluation import format_scores, score
from cait_jax.history import Row
from cait_jax.model.inspection import BRANCHES
from cait_jax.model.parameters import Params
from cait_jax.training.checkpoints import Checkpoints
from cait_jax.training.feed import device_batches, device_votes
from cait_jax.training.interruption import Interrupted, catching_signals
from cait_jax.training.logbook import Logbook
from cait_jax.training.meter import Meter
from cait_jax.training.plan import Given, Plan
from cait_jax.training.programs import compiled
from cait_jax.training.state import initial_state
from cait_jax.training.step import Report, trace_step
from cait_jax.weights import native

_log = logging.getLogger(__name__)

_MOST_FAILURES = 10


class DivergedError(CaitError):
    """The loss or the gradient stopped being finite, and stayed so."""


class Loop:
    """Takes up the run in `workdir` where it stands. All processes must call it together."""

    def __init__(
        self,
        plan: Plan,
        given: Given,
        splits: tuple[data.Split, data.Split],
        workdir: epath.Path,
        *,
        keep_files: bool,
    ) -> None:
        """Without `keep_files`, only what a resume would need is saved."""
        self.plan, self.workdir, self.keep_files = plan, workdir, keep_files
        self.train_split, self.eval_split = splits
        self.checkpoints = Checkpoints(workdir / "checkpoints", plan)
        restored = self.checkpoints.restore()
        self.state, extras = restored or (initial_state(plan, given.start), {})
        self.step, self.meter = int(self.state.step), Meter(**extras)
        self.logbook = Logbook(workdir, self.step if restored else -1)
        whole = jax.tree.map(lambda _: sharding.replicated(plan.mesh), given.teacher)
        self.teacher_params = sharding.to_devices(given.teacher, whole)

    def run(self) -> None:
        """Trains to the last step, or raises `Interrupted` with the work saved."""
        plan, train = self.plan, self.plan.config.train
        self.logbook.rewrite()
        with contextlib.ExitStack() as stack:
            batches = stack.enter_context(device_batches(plan, self.train_split, self.step))
            step = compiled(trace_step(plan, self.teacher_params))
            if plan.config.init_from and not self.logbook.rows and self.step == 0:
                self.logbook.add({"step": 0} | self._evaluate())
            signals = stack.enter_context(catching_signals())
            stack.callback(self.checkpoints.wait)
            progress = stack.enter_context(console.Progress("step", plan.steps, self.step))
            profiler, ballots = stack.enter_context(contextlib.ExitStack()), device_votes(plan)

            while self.step < plan.steps:
                self._profile(profiler)
                started = time.perf_counter()
                overdue = time.monotonic() - self.checkpoints.time > 60 * train.checkpoint_minutes
                votes = ballots[bool(signals), overdue]
                batch = next(batches)
                waiting = time.perf_counter() - started
                self.state, report = step(self.state, batch, self.teacher_params, votes)
                report = jax.device_get(report)
                self.step += 1
                self.meter.add(report, time.perf_counter() - started, waiting)
                self._check_finite(report)
                self._measure(report, progress)

                stop, save = report.votes
                stop |= jax.process_count() == 1 and bool(signals)  # Alone, there is no vote.
                if stop or save or self._is_due(train.checkpoint_every, at_end=self.keep_files):
                    self._save()
                self.checkpoints.poll()
                if stop:
                    raise Interrupted(
                        f"Stopped at step {self.step} of {plan.steps}, and saved in "
                        f"{self.workdir}. To go on, run it again with the same workdir.",
                        signals[0] if signals else signal.SIGTERM,
                    )

    def save_model(self, name: str, params: Params) -> native.Weights:
        weights = self.plan.weights(sharding.to_host(params, self.plan.mesh))
        with hosts.together():
            if hosts.is_leader():
                native.save(weights, self.workdir / name, step=self.step)
        return weights

    def _is_due(self, every: int | None, *, at_end: bool = True) -> bool:
        return (every is not None and self.step % every == 0) or (
            at_end and self.step == self.plan.steps
        )

    def _measure(self, report: Report, progress: console.Progress) -> None:
        train = self.plan.config.train
        row, is_logged = self.meter.row(train.batch_size), self._is_due(train.log_every)
        note = f"loss {row['train/loss']:.3f}, {row['train/images_per_second']:,.1f} images/s"
        progress.advance(1, note, milestone=is_logged)
        if is_logged:
            row["train/learning_rate"], self.meter = float(report.learning_rate), Meter()
        else:
            row = {}
        if self._is_due(self.plan.eval_every):
            row |= self._evaluate()
        if row:
            self.logbook.add({"step": self.step} | row)

    def _evaluate(self) -> Row:
        plan = self.plan
        scores = score(
            plan.model, self.state.params, plan.preprocessing, self.eval_split, plan.mesh
        )
        console.say(f"Step {self.step}: {format_scores(scores)}")
        best = max((row.get("eval/top1", -1) for row in self.logbook.rows), default=-1)
        if self.keep_files and scores["top1"] > best:
            self.save_model("best", self.state.params)
        row = {f"eval/{key}": scores[key] for key in ("top1", "top5", "loss", "count", "broken")}
        return row | (self._diagnostics() if plan.config.train.diagnostics else {})

    def _diagnostics(self) -> Row:
        plan = self.plan
        model = from_weights(plan.weights(sharding.to_host(self.state.params, plan.mesh)))
        with data.eval_batches(self.eval_split, plan.preprocessing, batch_size=32) as batches:
            batch = next(batches)
        images = plan.preprocessing.normalize(batch.images[batch.valid])
        return {
            f"{name}/{BRANCHES[branch]}_{block:02}": float(value)
            for name, values in model.diagnostics(images).items()
            for (block, branch), value in np.ndenumerate(values)
        }

    def _check_finite(self, report: Report) -> None:
        failures = int(report.failures)
        if failures >= _MOST_FAILURES or (failures > 1 and self.step == self.plan.steps):
            raise DivergedError(
                f"The loss or its gradient has not been finite since step "
                f"{self.step - failures + 1}, so the run stops at step {self.step}. Those updates "
                "were skipped, and every checkpoint is finite. In a new workdir, lower "
                "train.learning_rate or set train.clip_norm."
            )
        if failures and hosts.is_leader():
            _log.warning("Skipped step %d: its loss or gradient is not finite.", self.step)

    def _save(self) -> None:
        self.checkpoints.wait()
        with hosts.together():
            self.logbook.rewrite()  # No checkpoint may be ahead of the log.
        self.checkpoints.save(self.state, self.step, dataclasses.asdict(self.meter))

    def _profile(self, profiler: contextlib.ExitStack) -> None:
        train = self.plan.config.train
        if train.profile_start is not None and hosts.is_leader():
            if self.step == train.profile_start:
                profiler.enter_context(jax.profiler.trace(self.workdir))
            elif self.step == train.profile_start + train.profile_steps:
                profiler.close()
