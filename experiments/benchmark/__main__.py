"""Times this project beside timm on the present device: python -m experiments.benchmark

Each side of each case is a process of its own. Both load the same weights and must give the same
logits; then they take turns, so that a noisy machine treats them alike.
"""

import argparse
import dataclasses
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import cait_jax as cait
from cait_jax.model.cost import multiply_adds
from cait_jax.ops.precision import operand_dtype
from experiments.benchmark.protocol import Case

MODELS = ("cait_xxs24@224", "cait_s24@224", "cait_s24@384")
TOLERANCE = {"float32": 1e-4, "bfloat16": 5e-2}  # Of the difference's norm over the logits'.


class Side:
    """A worker process, which answers each request with a line of JSON."""

    def __init__(self, python: str, module: str, case: Case) -> None:
        self._process = subprocess.Popen(
            [python, "-m", f"experiments.benchmark.{module}", json.dumps(dataclasses.asdict(case))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        )

    def ask(self, request: str) -> Any:
        assert self._process.stdin and self._process.stdout
        print(request, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline() or sys.exit("A worker has failed."))

    def close(self) -> None:
        self._process.communicate("")


def export_weights(model: str, folder: Path) -> cait.Classifier:
    """Every parameter is random and γ is large, so that agreement means something."""
    name, size = model.split("@")
    fresh = cait.create(name, image_size=int(size), layerscale_init=0.5)
    random = np.random.default_rng(0)
    params = jax.tree.map(
        lambda p: p + 0.02 * random.standard_normal(p.shape, np.float32), fresh.params
    )
    fresh.replace(params=params).export_timm(folder)
    return fresh


def compare(case: Case, ours: Side, timm: Side, flops: int, rounds: int) -> dict[str, Any]:
    facts = ours.ask("facts"), timm.ask("facts")
    logits = [np.array(side.pop("logits")) for side in facts]
    difference = float(np.linalg.norm(logits[0] - logits[1]) / np.linalg.norm(logits[1]))
    if not difference < TOLERANCE[case.precision]:
        sys.exit(f"The logits differ by {difference:.1e} for {case}.")
    turns = [ours.ask("time") | timm.ask("time") for _ in range(rounds)]
    rates = {name: [turn[name] for turn in turns] for name in turns[0]}
    medians = {name: statistics.median(values) for name, values in rates.items()}
    return dataclasses.asdict(case) | {
        "rates": rates,
        "ratio": medians["ours"] / max(rate for name, rate in medians.items() if name != "ours"),
        "arithmetic_rate": medians["ours"] * flops * (3 if case.training else 1),
        "difference": difference,
        "ours": facts[0],
        "timm": facts[1],
    }


def table(results: list[dict[str, Any]]) -> str:
    def rate(values: list[float]) -> str:
        median = statistics.median(values)
        spread = (max(values) - min(values)) / 2 / median
        return f"{median:,.{0 if median >= 100 else 1}f} ±{spread:.0%}"

    # The best that any case saw, since a busy machine can only lower it.
    peaks = dict(sorted((r["precision"], r["ours"]["product_rate"]) for r in results))
    lines = [
        "| Model | Job | Batch | Type | Ours | timm, eager | timm, compiled | Ratio | "
        "Share of product rate | Activation MB per image, ours / timm |",
        "|---" * 10 + "|",
    ]
    for r in results:
        rates = [
            rate(r["rates"][k]) if k in r["rates"] else "" for k in ("ours", "eager", "compiled")
        ]
        memory = " / ".join(f"{r[side]['activation_bytes'] / 1e6:.0f}" for side in ("ours", "timm"))
        cells = [r["model"], "train" if r["training"] else "infer", r["batch"], r["precision"]]
        share = r["arithmetic_rate"] / peaks[r["precision"]]
        cells += [*rates, f"**{r['ratio']:.2f}**", f"{share:.0%}", memory * r["training"]]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    ours, timm = results[0]["ours"], results[0]["timm"]
    return "\n".join(lines) + (
        f"\n\nImages/s: median ± half the range. {ours['hardware']}; {ours['versions']}; "
        f"{timm['versions']}. Product rate in TFLOP/s: "
        f"{', '.join(f'{rate / 1e12:.3g} in {precision}' for precision, rate in peaks.items())}.\n"
    )


def main() -> None:
    jax.config.update("jax_platforms", "cpu")  # The device belongs to the workers.
    on_gpu = Path("/dev/nvidiactl").exists()
    # A CPU without bfloat16 instructions would only time each side's emulation of them.
    precisions = ["bfloat16"] if on_gpu else sorted({operand_dtype("auto").name, "float32"})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="NAME@SIZE")
    parser.add_argument("--precisions", nargs="+", default=precisions)
    parser.add_argument("--infer", nargs="*", type=int, default=[256] if on_gpu else [1, 32])
    parser.add_argument("--train", nargs="*", type=int, default=[128] if on_gpu else [16])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--at_once", type=int, default=6 if on_gpu else 1, help="cases compiling")
    parser.add_argument(
        "--compile", choices=("whole", "blocks", "nothing"), default="whole" if on_gpu else "blocks"
    )
    parser.add_argument("--timm_python", default=sys.executable)
    parser.add_argument("--output", type=Path, help="a .md file; the raw figures go beside it")
    arguments = parser.parse_args()

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        cases, flops = [], {}
        for model in arguments.models:
            folder = f"{scratch}/{model}"
            flops[model] = 2 * multiply_adds(export_weights(model, Path(folder)).config)
            # Above 224 px timm needs six times the memory, so the largest jobs get a quarter.
            share = 4 if int(model.split("@")[1]) > 224 else 1
            jobs = [(False, batch // share if on_gpu else batch) for batch in arguments.infer]
            jobs += [(True, batch // share) for batch in arguments.train]
            cases += [
                Case(model, folder, training, max(batch, 1), p, arguments.compile)
                for p, (training, batch) in itertools.product(arguments.precisions, jobs)
            ]
        for start in range(0, len(cases), arguments.at_once):
            group = [
                (
                    case,
                    Side(sys.executable, "ours", case),
                    Side(arguments.timm_python, "rival", case),
                )
                for case in cases[start : start + arguments.at_once]
            ]
            for _, *sides in group:  # Nothing is timed while anything still compiles.
                for side in sides:
                    side.ask("ready")
            for case, ours, timm in group:
                results.append(compare(case, ours, timm, flops[case.model], arguments.rounds))
                ours.close()
                timm.close()
                print(table(results).splitlines()[-3], file=sys.stderr, flush=True)
                if arguments.output:
                    arguments.output.write_text(table(results))
                    arguments.output.with_suffix(".json").write_text(json.dumps(results))
    print(table(results))


if __name__ == "__main__":
    main()
