import json
import logging
import os
import shutil
import signal
import tarfile

import jax
import numpy as np
import pytest
from etils import epath
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cait_jax as cait
from cait_jax.training import checkpoints, lock, loop, programs
from cait_jax.training.config_files import flatten_settings
from tests.helpers import FIXTURES, assert_close, checksums, logged, run_config, write_folder

SETTINGS = {"train.checkpoint_every": 3, "train.ema_decay": 0.9, "train.keep_checkpoints": 3}


def train(workdir, overrides=None):
    return cait.train(run_config(SETTINGS | (overrides or {})), workdir)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    train(workdir)
    return workdir


@pytest.fixture
def unfinished(finished, tmp_path):
    """As if killed just after the last step's log row, with checkpoints at 6 and 9."""
    workdir = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(workdir / "model")
    shutil.rmtree(workdir / "checkpoints/12")
    return workdir


def test_a_finished_workdir(finished):
    names = {path.name for path in finished.iterdir()}
    assert {"config.json", "curves.png", "model", "model_ema", "best"} <= names
    assert {path.name for path in (finished / "checkpoints").iterdir()} == {"6", "9", "12"}
    rows = [json.loads(line) for line in (finished / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [4, 6, 8, 12]
    assert rows[-1]["eval/count"] == 1000
    assert 0 <= rows[-1]["train/input_wait"] <= 1
    events = EventAccumulator(str(finished)).Reload().Scalars("train/loss")
    assert (events[-1].step, events[-1].value) == (12, pytest.approx(rows[-1]["train/loss"]))

    def top1(name):
        return cait.evaluate(finished / name, "sample", precision="float32")["top1"]

    assert cait.evaluate(finished)["top1"] == rows[-1]["eval/top1"]
    assert top1("best") == max(rows[1]["eval/top1"], rows[-1]["eval/top1"])
    assert_close(cait.load(finished / "checkpoints/12").params, cait.load(finished).params, 0)


def test_rerunning_changes_nothing(finished):
    def files():
        return {f: (f.stat().st_mtime_ns, f.stat().st_size) for f in finished.rglob("*")}

    before = files()
    assert train(finished).history[-1]["step"] == 12
    assert files() == before


def test_seeds_share_a_compiled_step_but_edited_code_does_not(monkeypatch):
    steps = []
    monkeypatch.setattr(loop, "compiled", lambda t: steps.append(programs.compiled(t)) or steps[-1])
    train(None, {"seed": 1})
    train(None, {"seed": 2})
    monkeypatch.setattr("cait_jax.ops.gelu", jax.nn.relu)
    train(None, {"seed": 2})
    assert steps[0] is steps[1] is not steps[2]


def test_a_muon_run_resumes_exactly_and_notices_another_teacher(finished, tmp_path):
    teacher, workdir = cait.load(finished), tmp_path / "run"
    teacher.save(tmp_path / "teacher")
    settings = {"train.optimizer": "muon", "distill.teacher": tmp_path / "teacher"}
    train(workdir, settings)
    unbroken = checksums(workdir, 12)
    for finish in ("model", "checkpoints/12"):
        shutil.rmtree(workdir / finish)
    train(workdir, settings)
    assert checksums(workdir, 12) == unbroken

    cait.load(finished / "model_ema").save(tmp_path / "teacher")
    with pytest.raises(cait.CaitError, match="teacher_weights"):
        train(workdir, settings)


def test_without_a_workdir_nothing_stays_and_the_step_compiles_once(
    finished, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        run = train(None)
    assert caplog.text.count("Compiling jit(train_step)") == 1
    assert_close(run.model.params, cait.load(finished).params, 0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("damage", ["truncate", "values", "metadata", "unfinished"])
def test_a_bad_newest_checkpoint_is_set_aside(damage, unfinished, finished, caplog):
    newest = unfinished / "checkpoints/9"
    if damage == "truncate":
        for file in newest.glob("params/ocdbt.process_0/d/*"):
            file.write_bytes(file.read_bytes()[:100])
    elif damage == "values":  # Orbax reads these without complaint; only the checksums can tell.
        shutil.rmtree(newest / "params")
        shutil.copytree(unfinished / "checkpoints/6/params", newest / "params")
    elif damage == "metadata":
        (newest / "_CHECKPOINT_METADATA").unlink()
    else:
        newest.rename(newest.with_name("9.orbax-checkpoint-tmp"))
    with open(unfinished / "metrics.jsonl", "a") as log:
        log.write('{"step": 1')

    train(unfinished)
    assert "Moved the" in caplog.text
    assert len(list((unfinished / "set_aside").iterdir())) == 1
    assert checksums(unfinished, 12) == checksums(finished, 12)
    assert logged(unfinished) == logged(finished)


def test_if_all_are_damaged_the_run_stops_every_time(unfinished):
    for step in ("6", "9"):
        shutil.rmtree(unfinished / "checkpoints" / step / "ema")
    for _ in range(2):
        with pytest.raises(cait.CaitError, match="Every checkpoint"):
            train(unfinished)


def test_other_settings_are_refused_and_extending_is_explicit(unfinished, tmp_path):
    with pytest.raises(cait.CaitError, match=r"seed: 0 -> 1\n  train\.weight_decay: 0\.05 -> 0\.1"):
        train(unfinished, {"seed": 1, "train.weight_decay": 0.1})
    with pytest.raises(cait.CaitError, match=r"dataset\.train: 6000 images"):
        train(unfinished, {"data.source": write_folder(tmp_path / "data", {"a": 4, "b": 4})})
    with pytest.raises(cait.CaitError, match=r"train\.extend=True"):
        train(unfinished, {"train.steps": 14})
    run = train(unfinished, {"train.steps": 14, "train.extend": True, "train.log_every": 1})
    assert [row["step"] for row in run.history] == [4, 6, 8, 10, 11, 12, 13, 14]


def test_an_interrupt_keeps_the_work(finished, tmp_path, monkeypatch):
    measure = loop.Loop._measure

    def interrupt_at_5(self, *arguments):
        measure(self, *arguments)
        if self.step == 5:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(loop.Loop, "_measure", interrupt_at_5)
    with pytest.raises(KeyboardInterrupt, match="Stopped at step 5 of 12"):
        train(tmp_path)
    assert cait.load(tmp_path).class_names == cait.load(finished).class_names
    train(tmp_path)
    assert checksums(tmp_path, 12) == checksums(finished, 12)
    assert logged(tmp_path) == logged(finished)


def test_divergence_stops_the_run_with_finite_checkpoints(tmp_path):
    with pytest.raises(cait.CaitError, match="not been finite since step 2"):
        train(tmp_path, {"train.learning_rate": 1e30, "train.warmup_epochs": 0})
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(cait.load(tmp_path).params))
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


def test_a_full_disk_is_explained_and_loses_nothing(unfinished, finished, monkeypatch):
    def full(path, *_, **__):
        path.with_name(f"{path.name}.orbax-checkpoint-tmp").mkdir()
        raise ValueError("RESOURCE_EXHAUSTED: No space left on device")

    monkeypatch.setattr(checkpoints.ocp, "save_checkpointables_async", full)
    with pytest.raises(cait.CaitError, match=r"step 12.*the disk is full"):
        train(unfinished)
    assert {path.name for path in (unfinished / "checkpoints").iterdir()} == {"6", "9"}
    monkeypatch.undo()
    train(unfinished)
    assert checksums(unfinished, 12) == checksums(finished, 12)


def test_a_workdir_in_use_or_holding_something_else_is_refused(tmp_path):
    with lock.locked(epath.Path(tmp_path)), pytest.raises(cait.CaitError, match="Another run"):
        train(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(cait.CaitError, match="not a run's"):
        train(tmp_path)


def test_a_buckets_lease_excludes_the_living_and_outlasts_no_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.2)
    path = epath.Path(tmp_path / ".lock")
    path.write_text("a run that crashed")
    with lock._lease(path), pytest.raises(cait.CaitError, match="Another run"), lock._lease(path):
        pass
    assert not path.exists()


def test_format_version_1_still_opens(tmp_path):
    """The fixture is a run of 12 steps, with its checkpoint of step 9 and its final model."""
    with tarfile.open(FIXTURES / "run_format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    last = logged(tmp_path)[-1]
    saved = cait.load(tmp_path / "model", precision="float32")
    assert cait.evaluate(saved, "sample")["loss"] == pytest.approx(last["eval/loss"], abs=1e-4)
    shutil.rmtree(tmp_path / "model")
    settings = flatten_settings(json.loads((tmp_path / "config.json").read_text()))
    known = flatten_settings(cait.default_config().to_dict())
    config = cait.get_config("quickstart", {k: v for k, v in settings.items() if k in known})
    assert_close(cait.train(config, tmp_path).model.params, saved.params, 1e-3)
    assert logged(tmp_path)[-1] == pytest.approx(last, abs=2e-3)
