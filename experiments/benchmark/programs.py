"""Times whole commands beside timm scripts that do the same.

    python -m experiments.benchmark.programs --photos FOLDER --classes FOLDER --quickstart

Compilation caches are warm: each command of ours has run once before it is timed.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

from experiments.benchmark.__main__ import export_weights

DEIT = "timm/deit_tiny_patch16_224.fb_in1k"


def run(command: list[str]) -> tuple[float, str]:
    """The seconds from start to exit, and the last accuracy printed."""
    with tempfile.TemporaryDirectory() as workdir:
        command = [part.replace("{workdir}", workdir) for part in command]
        started = time.perf_counter()
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        seconds = time.perf_counter() - started
    return seconds, "".join(f" ({top1})" for top1 in re.findall(r"top-1 ([\d.]+%)", output)[-1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of photos, for predict")
    parser.add_argument("--classes", type=Path, help="train/ and test/ folders, for fine-tuning")
    parser.add_argument("--quickstart", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--timm_python", default=sys.executable)
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    ours = [sys.executable, "main.py"]
    theirs = [arguments.timm_python, "-m", "experiments.benchmark.rival_programs"]

    with tempfile.TemporaryDirectory() as model:
        jobs = {}
        if arguments.photos:
            export_weights("cait_s24@224", Path(model))
            photos = sorted(map(str, arguments.photos.iterdir()))
            for files in (photos[:1], photos):
                jobs[f"`predict`, S24, {len(files)} photos"] = (
                    [*ours, "predict", f"--model={model}", *files],
                    [*theirs, "predict", model, *files],
                )
        if arguments.classes:
            settings = {
                "init_from": DEIT,
                "data.source": arguments.classes,
                "model.image_size": 128,
            }
            flags = [f"--config.{name}={value}" for name, value in settings.items()]
            jobs["Fine-tune DeiT-T at 128 px"] = (
                [*ours, "--config=finetune", *flags, "--workdir={workdir}"],
                [*theirs, "finetune", DEIT, str(arguments.classes)],
            )
        if arguments.quickstart:
            jobs["Quickstart"] = (
                [*ours, "--config=quickstart", "--workdir={workdir}"],
                [*theirs, "quickstart"],
            )

        print("| Job | Ours, first run | Ours | timm | Ratio |\n|---|---|---|---|---|")
        for name, commands in jobs.items():
            first, _ = run(commands[0])
            turns = [[run(command) for command in commands] for _ in range(arguments.rounds)]
            medians = [statistics.median(turn[side][0] for turn in turns) for side in (0, 1)]
            cells = [f"{seconds:.1f} s{turns[-1][side][1]}" for side, seconds in enumerate(medians)]
            ratio = medians[1] / medians[0]
            print(f"| {name} | {first:.1f} s | {' | '.join(cells)} | **{ratio:.2f}** |", flush=True)


if __name__ == "__main__":
    main()
