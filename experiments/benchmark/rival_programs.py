"""What a timm user would write to predict, to fine-tune, or to train the quickstart's model.

All are eager: `torch.compile` takes longer than these jobs do.
"""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import datasets, transforms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Batches = Iterable[tuple[torch.Tensor, torch.Tensor]]


def predict(folder: str, *files: str) -> None:
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).to(DEVICE).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for start in range(0, len(files), 8):
        batch = files[start : start + 8]
        images = torch.stack([transform(Image.open(file).convert("RGB")) for file in batch])
        with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
            best = model(images.to(DEVICE)).float().softmax(-1).topk(5)
        print(*zip(batch, best.indices.tolist(), best.values.tolist(), strict=True), sep="\n")


def finetune(name: str, folder: str) -> None:
    def loader(split: str, *steps: Any) -> Any:
        normalize = transforms.Normalize(**{k: model.pretrained_cfg[k] for k in ("mean", "std")})
        transform = transforms.Compose([*steps, transforms.ToTensor(), normalize])
        images = datasets.ImageFolder(f"{folder}/{split}", transform)
        return torch.utils.data.DataLoader(images, 32, shuffle=split == "train")

    classes = len(list(Path(folder, "train").iterdir()))
    model = timm.create_model(f"hf-hub:{name}", pretrained=True, img_size=128, num_classes=classes)
    bicubic = {"interpolation": transforms.InterpolationMode.BICUBIC}
    crop = transforms.RandomResizedCrop(128, (0.8, 1), **bicubic)
    train = loader("train", crop, transforms.RandomHorizontalFlip())
    fit(
        model,
        lambda: train,
        loader("test", transforms.Resize(128, **bicubic)),
        10,
        len(train),
        3e-4,
    )


def quickstart() -> None:
    sample = np.load(Path(__file__).parents[2] / "cait_jax/data/assets/fashion_mnist.npz")
    (x, y), test = (
        (
            torch.tensor(sample[f"{split}_images"])[:, None] / 127.5 - 1,
            torch.tensor(sample[f"{split}_labels"]).long(),
        )
        for split in ("train", "test")
    )

    def epoch() -> Batches:
        for rows in torch.randperm(len(x)).split(64):
            flipped = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, x[rows].flip(-1), x[rows])
            yield flipped.roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3)), y[rows]

    shape = {"img_size": 28, "patch_size": 7, "in_chans": 1, "embed_dim": 64, "depth": 4}
    model = timm.create_model("cait_xxs24_224", num_classes=10, init_values=0.1, **shape)
    fit(model, epoch, [test], 40, -(-len(x) // 64), 3e-3)


def fit(
    model: Any, epoch: Callable[[], Batches], test: Batches, epochs: int, steps: int, rate: float
) -> None:
    model.to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, epochs * steps)
    for _ in range(epochs):
        for images, labels in epoch():
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(
                    model(images.to(DEVICE)), labels.to(DEVICE)
                )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        hits = [model.eval()(x.to(DEVICE)).argmax(-1).cpu() == y for x, y in test]
    print(f"top-1 {torch.cat(hits).float().mean():.2%}")


if __name__ == "__main__":
    torch.manual_seed(0)
    programs: dict[str, Any] = {"predict": predict, "finetune": finetune, "quickstart": quickstart}
    programs[sys.argv[1]](*sys.argv[2:])
