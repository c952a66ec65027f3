"""The relaunch loop, against a `gcloud` that only plays back states and exit codes."""

import os
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "scripts/tpu_pod.sh"
GCLOUD = """#!/bin/bash
next() { head -1 "$1"; tail -n +2 "$1" > rest; mv rest "$1"; }
case "$*" in
*" describe "*) next states ;;
*".venv/bin/cait"*) echo "run ${*##*bin/cait }" >> calls; exit "$(next codes)" ;;
*" create "* | *" delete "*) echo "$4" >> calls ;;
esac
"""


def play(folder, states, codes):
    for name, text in (("gcloud", GCLOUD), ("states", states), ("codes", codes)):
        (folder / name).write_text(text.replace(",", "\n") + "\n")
    (folder / "gcloud").chmod(0o755)
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    settings = {"ZONE": "z", "TYPE": "t", "RUNTIME": "r", "PAUSE": "0"}
    environment = os.environ | settings | {"PATH": f"{folder}:{os.environ['PATH']}"}
    command = [SCRIPT, "--workdir=gs://b/$(x) y"]
    status = subprocess.run(command, cwd=folder, env=environment, timeout=30).returncode
    return status, (folder / "calls").read_text().splitlines()


def test_a_preempted_slice_is_made_again(tmp_path):
    status, calls = play(tmp_path, ",PROVISIONING,ACTIVE,SUSPENDING,SUSPENDED,,ACTIVE", "255,0")
    assert [call.split()[0] for call in calls] == ["create", "run", "delete"] * 2
    assert r"--workdir=gs://b/\$\(x\)\ y" in calls[1]
    assert status == 0


def test_a_run_that_keeps_failing_is_given_up(tmp_path):
    status, calls = play(tmp_path, "ACTIVE,ACTIVE,ACTIVE", "1,1,1")
    assert (status, len(calls)) == (1, 3)
