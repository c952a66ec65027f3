"""Training input speed beside timm's, on the same photos and the same cores (Linux).

    python -m experiments.benchmark.input PHOTOS [--megapixels 12] [--cores 1]

Needs timm. The sides take turns, and the table gives medians. Each makes batches with the paper's
recipe. "timm, float" also normalises and erases on the host, as DeiT's training script does;
"timm, uint8" and this project leave that to the accelerator.
"""

import argparse
import itertools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import timm.data
import torch
from PIL import Image

from cait_jax import data


def arrange(photos: str, root: Path, megapixels: float | None, count: int) -> None:
    """Fills a class folder with the photos, or with enlarged copies that keep their detail."""
    (root / "photo").mkdir()
    paths = list(itertools.islice(data.find_images([photos]), count))
    if megapixels is None:
        for number, path in enumerate(paths):
            (root / "photo" / f"{number}.jpg").symlink_to(path.resolve())
        return
    # A mosaic at the photos' own resolution: a smooth enlargement would decode too quickly.
    height = round(math.sqrt(megapixels * 1e6 * 3 / 4))
    mosaic, tiles = Image.new("RGB", (height * 4 // 3, height)), itertools.cycle(paths)
    for corner in itertools.product(range(0, mosaic.width, 333), range(0, height, 333)):
        mosaic.paste(Image.open(next(tiles)), corner)
    mosaic.save(root / "photo/0.jpg", quality=90)
    for number in range(1, count):
        (root / "photo" / f"{number}.jpg").symlink_to("0.jpg")


def images_per_second(batches: Iterator[Any], batch_size: int, seconds: float) -> float:
    """Counts from the first batch on, and never pauses, so that nothing is prefetched for free."""
    next(batches)
    start, images = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        next(batches)
        images += batch_size
    return images / elapsed


def time_ours(root: Path, args: argparse.Namespace, workers: int) -> float:
    with data.train_batches(
        data.open_split(data.DataConfig(str(root))),
        data.Preprocessing(args.size),
        data.Augmentation(),
        batch_size=args.batch_size,
        seed=time.time_ns(),
        workers=workers,
    ) as batches:
        for _ in range(2 * workers):  # until every process has started
            next(batches)
        return images_per_second(batches, args.batch_size, args.seconds)


def time_timm(root: Path, args: argparse.Namespace, uint8: bool) -> float:
    transform = timm.data.create_transform(
        args.size,
        is_training=True,
        use_prefetcher=uint8,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )
    dataset = timm.data.ImageDataset(str(root), transform=transform)
    loader = torch.utils.data.DataLoader(
        dataset,
        args.batch_size,
        sampler=torch.utils.data.RandomSampler(dataset, num_samples=10**9),
        num_workers=args.cores if args.cores > 1 else 0,
        collate_fn=timm.data.loader.fast_collate if uint8 else None,
    )
    return images_per_second(iter(loader), args.batch_size, args.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", help="a folder of photos")
    parser.add_argument("--megapixels", type=float, help="use mosaics of this size instead")
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch_size", type=int, default=24)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each turn")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    # Threads and processes inherit this, so neither side can borrow another core.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        arrange(args.photos, root, args.megapixels, count=1000)
        sides: dict[str, Callable[[], float]] = {
            "timm, float": lambda: time_timm(root, args, uint8=False),
            "timm, uint8": lambda: time_timm(root, args, uint8=True),
            "cait-jax, threads": lambda: time_ours(root, args, workers=0),
            "cait-jax, processes": lambda: time_ours(root, args, workers=args.cores),
        }
        turns = [[measure() for measure in sides.values()] for _ in range(args.turns)]

    print(f"| {args.cores} core(s) | Images/s | Range | Against timm, float | Cores for 10,000/s |")
    print("|---|---|---|---|---|")
    baseline = statistics.median(turn[0] for turn in turns)
    for name, rates in zip(sides, zip(*turns, strict=True), strict=True):
        rate = statistics.median(rates)
        print(
            f"| {name} | {rate:.0f} | {min(rates):.0f}-{max(rates):.0f} | {rate / baseline:.2f}x "
            f"| {10_000 * args.cores / rate:.1f} |"
        )


if __name__ == "__main__":
    main()
