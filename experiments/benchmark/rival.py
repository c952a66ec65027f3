"""timm's side: eager and under `torch.compile`, with fused AdamW and autocast."""

import copy
import time
from collections.abc import Callable
from typing import Any

import timm
import torch
import torch._functorch.config

from experiments.benchmark.protocol import Case, given_case, per_second, serve

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DROP_PATH = {"cait_xxs24": 0.05, "cait_xs24": 0.05, "cait_s36": 0.2, "cait_m24": 0.2}  # Else 0.1.


def images(case: Case, count: int) -> torch.Tensor:
    return torch.from_numpy(case.images(count)).permute(0, 3, 1, 2).to(DEVICE)


def autocast(case: Case) -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=case.precision == "bfloat16")


def job(case: Case, model: Any, optimizer: torch.optim.Optimizer) -> Callable[[], Any]:
    x = images(case, case.batch)
    targets = torch.rand(case.batch, 1000, device=DEVICE).softmax(-1)

    def infer() -> None:
        with torch.inference_mode(), autocast(case):
            model(x)

    def train() -> None:
        with autocast(case):
            loss = torch.nn.functional.cross_entropy(model(x), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return train if case.training else infer


def activation_bytes(case: Case, model: torch.nn.Module) -> int:
    """What one more image adds to the tensors that eager autograd keeps."""

    def kept(count: int) -> int:
        storages = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), autocast(case):
            model(images(case, count))
        return sum(storage.nbytes() for storage in storages.values())

    return kept(3) - kept(2)


def wait(_: object = None) -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def warm_up(call: Callable[[], Any]) -> None:
    """Other cases are compiling on the same device, so this waits for memory and gives it back."""
    for attempt in range(60):
        try:
            call()
            return
        except torch.OutOfMemoryError:
            if attempt == 59:
                raise
        finally:
            torch.cuda.empty_cache()
        time.sleep(1)


def main() -> None:
    case = given_case()
    torch.backends.cudnn.benchmark = True
    torch._functorch.config.force_non_lazy_backward_lowering = True  # Holding no activations.
    rate = DROP_PATH.get(case.variant, 0.1)
    model = timm.create_model(f"local-dir:{case.folder}", pretrained=True, drop_path_rate=rate)
    model = model.to(DEVICE, memory_format=torch.channels_last).eval()
    with torch.no_grad(), autocast(case):
        logits = model(images(case, 2)).tolist()
    model.train(case.training)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0.05, fused=True)
    models = {"eager": model}
    if case.compile == "whole":
        models["compiled"] = torch.compile(model)
    elif case.compile == "blocks":  # One compile serves them all, which a CPU can afford.
        models["compiled"] = copy.deepcopy(model, {id(p): p for p in model.parameters()})
        for block in models["compiled"].blocks:
            block.compile()
    jobs = {name: job(case, variant, optimizer) for name, variant in models.items()}
    for call in reversed(jobs.values()):
        warm_up(call)
    serve(
        facts=lambda: {
            "logits": logits,
            "activation_bytes": activation_bytes(case, model) if case.training else 0,
            "versions": f"timm {timm.__version__}, PyTorch {torch.__version__}",
        },
        time=lambda: {name: case.batch * per_second(call, wait) for name, call in jobs.items()},
    )


if __name__ == "__main__":
    main()
