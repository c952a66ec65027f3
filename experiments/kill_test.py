"""Kills a two-host run again and again, and checks that it ends as an unbroken one does.

python experiments/kill_test.py [--kills 50]. Both hosts are processes on this machine's loopback.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MAIN = Path(__file__).parents[1] / "main.py"
SETTINGS = {
    "model.depth": 2,
    "model.drop_path": 0.1,
    "mesh.fsdp": 2,
    "train.batch_size": 32,
    "augment.mixup": 0.8,
    "augment.repeats": 3,
    "data.workers": 1,
    "train.ema_decay": 0.99,
    "train.log_every": 3,
    "train.eval_every": 50,
    "train.checkpoint_every": 10,
}
MOMENTS = ("at random", "at random", "during a save", "during a save", "while starting")
BLOWS = ("kill both", "kill both", "kill host 0", "kill host 1", "terminate host 1")


def launch(workdir: Path, steps: int) -> list[subprocess.Popen[bytes]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, str(MAIN), "--config=quickstart", f"--workdir={workdir}"]
    command += [f"--config.{k}={v}" for k, v in (SETTINGS | {"train.steps": steps}).items()]
    command += [f"--coordinator_address=127.0.0.1:{port}", "--num_processes=2"]
    with open(workdir.with_suffix(".log"), "ab") as log:
        return [
            subprocess.Popen(
                [*command, f"--process_id={index}"],
                env=os.environ | {"JAX_PLATFORMS": "cpu"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            for index in (0, 1)
        ]


def wait_for(condition: Callable[[], Any], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def newest_checkpoint(workdir: Path) -> int:
    return max(
        (int(p.name) for p in workdir.glob("checkpoints/*") if p.name.isdecimal()), default=0
    )


def has_survivors(host: subprocess.Popen[bytes]) -> bool:
    listing = subprocess.run(["ps", "-o", "stat=", "-s", str(host.pid)], capture_output=True)
    return any(not state.startswith(b"Z") for state in listing.stdout.split())


def strike(workdir: Path, steps: int, moment: str, blow: str, dice: random.Random) -> None:
    before, hosts = newest_checkpoint(workdir), launch(workdir, steps)
    if moment == "while starting":
        time.sleep(dice.uniform(2, 5))
    else:
        wait_for(lambda: newest_checkpoint(workdir) > before)
        if moment == "during a save":
            wait_for(lambda: list(workdir.glob("checkpoints/*-tmp")))
        time.sleep(dice.uniform(0, 0.05 if moment == "during a save" else 0.4))
    for host in hosts if "both" in blow else [hosts[int(blow[-1])]]:
        host.send_signal(signal.SIGKILL if "kill" in blow else signal.SIGTERM)
    for host in hosts:  # A scheduler gives the others a moment, and then ends them too.
        with contextlib.suppress(subprocess.TimeoutExpired):
            host.wait(4)
        host.kill()
        host.wait()
    wait_for(lambda: not any(map(has_survivors, hosts)), 10)
    assert newest_checkpoint(workdir) >= before, "a checkpoint was lost"


def finish(workdir: Path, steps: int) -> tuple[Any, ...]:
    statuses = [host.wait() for host in launch(workdir, steps)]
    assert statuses == [0, 0], workdir.with_suffix(".log").read_text()[-3000:]
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    metadata = json.loads((workdir / f"checkpoints/{steps}/_CHECKPOINT_METADATA").read_text())
    return (
        [{k: v for k, v in row.items() if "second" not in k and "wait" not in k} for row in rows],
        metadata["custom_metadata"]["checksums"],
        *((workdir / n / "model.safetensors").read_bytes() for n in ("model", "model_ema", "best")),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills, dice, dealt = parser.parse_args().kills, random.Random(0), collections.Counter[str]()
    scratch, steps = Path(tempfile.mkdtemp(prefix="kill-test-")), 20 * kills + 100
    print(f"Runs and logs are in {scratch}.", flush=True)
    expected = finish(scratch / "unbroken", steps)
    for _ in range(kills):
        moment, blow = dice.choice(MOMENTS), dice.choice(BLOWS)
        strike(scratch / "broken", steps, moment, blow, dice)
        dealt.update([moment, blow])
        print(f"{blow} {moment}: saved {newest_checkpoint(scratch / 'broken')}", flush=True)
    assert finish(scratch / "broken", steps) == expected, "the runs differ"
    print(f"After {kills} kills, the log, state and models equal the unbroken run's: {dict(dealt)}")


if __name__ == "__main__":
    main()
