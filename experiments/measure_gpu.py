"""Takes every GPU measurement in the docs: python -m experiments.measure_gpu

It checks and times the attention back ends, runs the benchmark beside timm, and trains on CIFAR-10.
Run it from the repository's root, with timm installed and the GPU otherwise idle.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

PARTS = ("attention", "benchmark", "cifar10")


def run(command: list[str], log: Path) -> bool:
    """Shows the command's output, saves it with the time taken, and says whether it succeeded."""
    started = time.monotonic()
    with (
        log.open("w", buffering=1) as file,
        subprocess.Popen(
            [sys.executable, "-u", *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process,
    ):

        def show(line: str) -> None:
            print(line, end="", flush=True)
            file.write(line)

        show(f"$ python {' '.join(command)}\n")
        for line in process.stdout or ():
            show(line)
        show(f"Exit status {process.wait()} after {time.monotonic() - started:.0f} s.\n")
    return process.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cifar10", metavar="SOURCE", help="a folder, in place of TFDS's download")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu"), help="a folder")
    arguments = parser.parse_args()
    output = arguments.output
    output.mkdir(parents=True, exist_ok=True)

    source = [f"--config.data.source={arguments.cifar10}"] if arguments.cifar10 else []
    commands = {
        "attention": ["main.py", "check-attention"],
        "benchmark": ["-m", "experiments.benchmark", f"--output={output}/benchmark.md"],
        "cifar10": ["main.py", "--config=cifar10", f"--workdir={output}/cifar10", *source],
    }
    failed = [part for part in arguments.parts if not run(commands[part], output / f"{part}.log")]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}. The logs are in {output}.")


if __name__ == "__main__":
    main()
