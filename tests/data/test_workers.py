"""Real processes and real signals, from a script that has no `__main__` guard."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cait_jax.data.workers import in_processes

SCRIPT = """
import os, signal, sys, time
from cait_jax import data

for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
split, _ = data.open_splits(data.DataConfig())
settings = data.Preprocessing(64), data.Augmentation()
with data.train_batches(split, *settings, batch_size=32, seed=0, workers=2) as batches:
    for line in sys.stdin:
        print(sum(len(next(batches).labels) for _ in range(12)), flush=True)
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        yield process
        process.kill()


def train_a_little(run):
    print(file=run.stdin, flush=True)
    assert run.stdout.readline() == "384\n"


def children(run):
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True).splitlines()
    return [int(pid) for pid, parent in map(str.split, table) if int(parent) == run.pid]


def test_signals_leave_the_workers_to_the_parent(run):
    train_a_little(run)
    workers = children(run)
    assert len(workers) == 2
    for number in (signal.SIGINT, signal.SIGTERM):
        os.killpg(run.pid, number)
        for worker in workers:  # as a cluster's scheduler does
            os.kill(worker, number)
    train_a_little(run)
    assert run.communicate(timeout=60) == ("", "")
    assert run.returncode == 0


def test_workers_end_quietly_with_a_killed_parent(run):
    train_a_little(run)
    run.kill()
    # The workers hold the parent's stderr open, so this returns only when they are all gone.
    assert run.communicate(timeout=60) == ("", "")


def test_a_worker_passes_on_errors_and_its_death_is_one():
    with in_processes(eval, 1) as call:
        assert call("print('noise') or 6 * 7") == 42
        with pytest.raises(ZeroDivisionError):
            call("1 / 0")
        with pytest.raises(RuntimeError, match="exit status 3"):
            call("__import__('os')._exit(3)")
