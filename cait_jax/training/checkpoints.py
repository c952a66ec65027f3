"""Saving the state in the background, and finding the newest copy that is whole.

A checkpoint is an Orbax folder of four flat dicts (`params`, `optimizer`, `ema`, `counters`).
Its metadata holds the format version, the model's description and a checksum of every array.
"""

import contextlib
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from etils import epath
from orbax.checkpoint import v1 as ocp

from cait_jax import hosts, storage
from cait_jax.errors import CaitError
from cait_jax.training.plan import Plan
from cait_jax.training.state import TrainState, abstract_state
from cait_jax.weights import native
from cait_jax.weights.checkpoint import FORMAT_VERSION, checksum, finished_checkpoints

_log = logging.getLogger(__name__)


class Checkpoints:
    """All processes must call each method together."""

    def __init__(self, folder: epath.Path, plan: Plan) -> None:
        self._folder, self._plan = folder, plan
        self._finisher = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self.step: int | None = None  # That of the last save or restore.
        self.time = time.monotonic()

    def restore(self) -> tuple[TrainState, dict[str, Any]] | None:
        """The newest whole checkpoint and its `extras`. Broken ones newer than it are set aside."""
        names = hosts.gather([path.name for path in finished_checkpoints(self._folder)])[0]
        restored = None
        damaged: list[str] = []
        for name in names:
            fault = None
            with hosts.together():
                try:
                    restored = self._read(self._folder / name)
                except CaitError:
                    raise
                except Exception as error:  # Orbax and its storage layer raise many kinds.
                    fault = _first_line(error)
            fault = next(filter(None, hosts.gather(fault)), None)
            if restored and not fault:
                state, notes = restored
                if jax.tree.map(int, _checksums(state)) == notes["checksums"]:
                    self.step = int(name)
                    self._set_aside(damaged)
                    return state, notes["extras"]
            restored = None
            damaged.append(name)
            fault = fault or "its values are not those that were saved"
            _log.warning("The checkpoint of step %s is damaged: %s.", name, fault)
        if damaged:
            raise CaitError(
                f"Every checkpoint in {self._folder} is damaged, so the run cannot resume. "
                "Restore one from a copy, or choose another --workdir to start afresh."
            )
        self._set_aside([])
        return None

    def save(self, state: TrainState, step: int, extras: dict[str, Any]) -> None:
        """Returns once the arrays are copied off the devices; the writing goes on behind."""
        self.wait()
        notes = {
            "format_version": FORMAT_VERSION,
            "model": native.describe(self._plan.weights(state.params)),
            "checksums": jax.tree.map(int, _checksums(state)),
            "extras": extras,
        }
        self.step, self.time = step, time.monotonic()
        with self._explaining_failure():
            writing = ocp.save_checkpointables_async(
                self._folder / str(step), _parts(state), custom_metadata=notes
            )
        self._pending = self._finisher.submit(self._finish, writing)

    def poll(self) -> None:
        """Raises now if the save in progress has failed, and not only at the next one."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _finish(self, writing: ocp.AsyncResponse[None]) -> None:
        """The oldest checkpoints go only once the new one is whole."""
        with self._explaining_failure():
            writing.result()
        if hosts.is_leader():
            for old in finished_checkpoints(self._folder)[
                self._plan.config.train.keep_checkpoints :
            ]:
                old.rmtree()

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if hosts.is_leader():  # Gives back the room that the attempt took.
                for partial in self._folder.glob(f"{self.step}.*"):
                    partial.rmtree(missing_ok=True)
            full = "No space left" in str(error) or "quota" in str(error)
            raise CaitError(
                f"Cannot write the checkpoint of step {self.step} to {self._folder}: "
                f"{'the disk is full' if full else _first_line(error)}. Earlier checkpoints are "
                "whole. Make room there and run the same command again."
            ) from error

    def _read(self, path: epath.Path) -> tuple[TrainState, dict[str, Any]]:
        # Each process reads alone, so that one that meets damage leaves no other at a barrier.
        context = ocp.Context()
        context.multiprocessing.active_processes = {jax.process_index()}
        context.multiprocessing.primary_host = jax.process_index()
        with context:
            notes = ocp.checkpointables_metadata(path).custom_metadata
            storage.require_version(notes, FORMAT_VERSION, path)
            abstract = abstract_state(self._plan)
            parts = ocp.load_checkpointables(path, _parts(abstract))
        leaves = [parts[part][name] for part, name, _ in _named_leaves(abstract)]
        return jax.tree.unflatten(jax.tree.structure(abstract), leaves), notes

    def _set_aside(self, damaged: list[str]) -> None:
        """Moves the damaged and the unfinished out of the way of the steps to come."""
        with hosts.together(), storage.writing(self._folder):
            if hosts.is_leader() and self._folder.exists():
                finished = {path.name for path in finished_checkpoints(self._folder)}
                for path in list(self._folder.iterdir()):
                    unfinished = path.name[0].isdecimal() and path.name not in finished
                    if unfinished or path.name in damaged:
                        target = (
                            self._folder.parent / "set_aside" / f"{path.name}-{time.time():.0f}"
                        )
                        storage.move_folder(path, target)
                        kind = "unfinished" if unfinished else "damaged"
                        _log.warning("Moved the %s checkpoint %s to %s.", kind, path.name, target)


def _named_leaves(state: TrainState) -> Iterator[tuple[str, str, Any]]:
    """Names leave out the positions in optax's chain, so the format does not depend on them."""
    for path, leaf in jax.tree.leaves_with_path(state):
        keys = [key for key in path if not isinstance(key, jax.tree_util.SequenceKey)]
        part, _, name = jax.tree_util.keystr(tuple(keys), simple=True, separator="/").partition("/")
        yield (part, name.replace("/", "."), leaf) if name else ("counters", part, leaf)


def _parts(state: TrainState) -> dict[str, dict[str, Any]]:
    parts: dict[str, dict[str, Any]] = {}
    for part, name, leaf in _named_leaves(state):
        parts.setdefault(part, {})[name] = leaf
    return parts


@jax.jit
def _checksums(state: TrainState) -> dict[str, dict[str, jax.Array]]:
    return jax.tree.map(checksum, _parts(state))


def _first_line(error: BaseException) -> str:
    while error.__cause__ is not None:  # Orbax wraps what the storage said.
        error = error.__cause__
    return f"{type(error).__name__}: {error}".partition("\n")[0][:200]
