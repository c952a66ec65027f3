"""Real processes, on loopback: signals, kills and several hosts."""

import json
import signal
import socket

import pytest

from tests import bucket
from tests.helpers import checksums, logged, run_flags

RECIPE = {
    "model.width": 48,  # Wide enough for FSDP to split the matrices.
    "model.drop_path": 0.1,
    "augment.mixup": 0.8,
    "augment.randaugment_ops": 2,
    "augment.repeats": 3,
    "train.ema_decay": 0.9,
    "train.learning_rate": 3e-4,
    "train.steps": 120,
    "train.log_every": 7,
    "train.eval_every": 60,
    "train.checkpoint_every": 25,
}


def flags(workdir, overrides=None):
    return [*run_flags(RECIPE | (overrides or {})), f"--workdir={workdir}"]


def host_flags(count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"--coordinator_address=127.0.0.1:{probe.getsockname()[1]}"
    return [[address, f"--num_processes={count}", f"--process_id={i}"] for i in range(count)]


def finish(*processes, status=0):
    outputs = [process.communicate(timeout=240)[0] for process in processes]
    assert [process.returncode for process in processes] == [status] * len(processes), outputs
    assert "Traceback" not in "".join(outputs)
    return outputs


def read_until(process, text):
    seen = []
    for line in process.stdout:
        seen.append(line)
        if text in line:
            return
    pytest.fail("".join(seen))


def assert_same_curve(workdir, other):
    for row, expected in zip(logged(workdir), logged(other), strict=True):
        assert row == pytest.approx(expected, abs=2.1e-3 if "eval/top1" in row else 1e-4)


@pytest.fixture
def unbroken(launch, tmp_path_factory):
    workdir = tmp_path_factory.getbasetemp() / "unbroken"
    if not workdir.exists():
        (output,) = finish(launch(*flags(workdir)))
        expected = ("parameters", "steps of", "evaluation images", "step ", "Step ", "Finished")
        assert all(any(word in line for word in expected) for line in output.splitlines()), output
    return workdir


def test_sigterm_and_then_kill_9_end_as_an_unbroken_run(launch, unbroken, tmp_path):
    process = launch(*flags(tmp_path))
    read_until(process, "step 14/")
    process.send_signal(signal.SIGTERM)
    assert "To go on" in finish(process, status=143)[0]

    process = launch(*flags(tmp_path))
    read_until(process, "step 77/")
    process.kill()
    process.wait()

    assert "Resuming from step" in finish(launch(*flags(tmp_path)))[0]
    assert checksums(tmp_path, 120) == checksums(unbroken, 120)
    assert logged(tmp_path) == logged(unbroken)


def test_two_hosts_stop_together_and_resume_with_fsdp(launch, unbroken, tmp_path):
    first, second = (launch(*flags(tmp_path), *host, devices=2) for host in host_flags(2))
    read_until(first, "step 42/")
    second.send_signal(signal.SIGTERM)
    finish(first, second, status=143)

    sharded = flags(tmp_path, {"mesh.fsdp": 4})
    outputs = finish(*(launch(*sharded, *host, devices=2) for host in host_flags(2)))
    assert "Resuming from step" in outputs[0]
    assert "step" not in outputs[1]
    assert_same_curve(tmp_path, unbroken)


def test_eight_devices_resume_on_two_and_then_on_one(launch, unbroken, tmp_path):
    for devices, text in ((8, "step 14/"), (2, "step 63/")):
        process = launch(*flags(tmp_path, {"mesh.fsdp": devices}), devices=devices)
        read_until(process, text)
        process.send_signal(signal.SIGINT)
        finish(process, status=130)
    finish(launch(*flags(tmp_path)))
    assert_same_curve(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("other", "message"),
    [("--config.seed=1", "seed: 0 -> 1"), ("--workdir={}/own", "do not see the same workdir")],
)
def test_hosts_that_disagree_all_say_so(other, message, launch, tmp_path):
    first, second = host_flags(2)
    processes = (
        launch(*flags(tmp_path), *first),
        launch(*flags(tmp_path), *second, other.format(tmp_path)),
    )
    assert all(message in output for output in finish(*processes, status=1))


def test_a_host_that_never_arrives(launch, tmp_path):
    process = launch(*flags(tmp_path), *host_flags(2)[0], "--startup_timeout=1")
    assert "not every host joined within 1 s" in finish(process, status=75)[0]


def test_a_workdir_in_a_bucket(launch, unbroken, monkeypatch):
    with bucket.serving() as (objects, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        process = launch(*flags("gs://bucket/run"))
        read_until(process, "step 56/")
        process.send_signal(signal.SIGTERM)
        finish(process, status=143)
        newest = max(int(n.split("/")[2]) for n in objects if n.endswith("commit_success.txt"))
        del objects[f"run/checkpoints/{newest}/commit_success.txt"]

        (output,) = finish(launch(*flags("gs://bucket/run")))
        assert f"Moved the unfinished checkpoint {newest}" in output
        assert "Resuming from step" in output
        (output,) = finish(launch("eval", "--model=gs://bucket/run", "--data=sample"))
        assert "on 1000 images" in output
    assert {n.split("/")[2] for n in objects if n.startswith("run/check")} == {"75", "100", "120"}
    assert (
        objects["run/model/model.safetensors"][1]
        == (unbroken / "model/model.safetensors").read_bytes()
    )
    steps = [json.loads(line)["step"] for line in objects["run/metrics.jsonl"][1].splitlines()]
    assert steps == [row["step"] for row in logged(unbroken)]
