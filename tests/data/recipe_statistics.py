"""Records the statistics of timm's recipe, which test_recipe.py holds ours to. Needs timm:

python tests/data/recipe_statistics.py
"""

import json
import random
from pathlib import Path

import numpy as np
from PIL import Image

RECORD = Path(__file__).with_suffix(".json")
SIZE = 48
QUANTILES = np.linspace(0.05, 0.95, 19)


def photo():
    """Gradients show where a crop was taken, and texture shows how it was filtered."""
    y, x = np.mgrid[0:1:90j, 0:1:120j]
    texture = np.random.RandomState(0).normal(0, 14, (90, 120, 3))
    colours = np.stack([40 + 170 * x, 60 + 110 * y, 190 - 130 * x * y], axis=-1)
    return Image.fromarray((colours + texture).clip(0, 255).astype(np.uint8))


def describe_images(images):
    """One number per image for each property; `images` is uint8 [n, size, size, 3]."""
    x = images.astype(np.float32)
    half = SIZE // 2
    return {
        "red": x[..., 0].mean((1, 2)),
        "green": x[..., 1].mean((1, 2)),
        "contrast": x.std((1, 2)).mean(1),
        "saturation": np.ptp(x, axis=3).mean((1, 2)),
        "sharpness": np.abs(np.diff(x, axis=2)).mean((1, 2, 3)),
        "left minus right": (x[:, :, :half, 0] - x[:, :, half:, 0]).mean((1, 2)),
        "top minus bottom": (x[:, :half, :, 1] - x[:, half:, :, 1]).mean((1, 2)),
        "filled": (images == (124, 116, 104)).all(3).mean((1, 2)),
    }


def describe_masks(name, masks):
    """Likewise for boxes, given as bool [n, size, size]."""
    rows, columns = masks.any(2), masks.any(1)
    return {
        f"{name} area": masks.mean((1, 2)),
        f"{name} width": columns.sum(1),
        f"{name} top": rows.argmax(1),
    }


def record(path, count=20_000):
    import timm.data
    import torch
    from timm.data.random_erasing import RandomErasing

    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    transform = timm.data.create_transform(
        SIZE,
        is_training=True,
        use_prefetcher=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
    )
    erase = RandomErasing(0.25, mode="pixel", device="cpu")
    mixup = timm.data.Mixup(0.8, 1.0, label_smoothing=0.1, num_classes=2)

    source, images, erased, pasted, targets = photo(), [], [], [], []
    for _ in range(count):
        images.append(np.asarray(transform(source)).transpose(1, 2, 0))
        erased.append(erase(torch.zeros(3, SIZE, SIZE))[0].numpy() != 0)
        pair = torch.arange(2.0).reshape(2, 1, 1, 1).repeat(1, 1, SIZE, SIZE)
        pair, target = mixup(pair, torch.arange(2))
        pasted.append((pair[0, 0] == 1).numpy())
        targets.append(target[0, 0].item())

    samples = describe_images(np.stack(images)) | {"own label": np.array(targets)}
    samples |= describe_masks("erased", np.stack(erased)) | describe_masks("cut", np.stack(pasted))
    lines = []
    for name, values in samples.items():
        # Just above each quantile, so that rounding cannot move a common value across it.
        points = np.unique((np.quantile(values, QUANTILES) + 2e-4).round(4).astype(float))
        shares = [[round(p, 4), round(float((values <= p).mean()), 4)] for p in points.tolist()]
        lines.append(f"{json.dumps(name)}: {json.dumps(shares)}")
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(RECORD)
