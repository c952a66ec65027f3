"""Files of named tensors, and the check that they are exactly the ones expected."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath
from jaxtyping import Float

from cait_jax import storage
from cait_jax.errors import CaitError

Tensors = dict[str, Float[np.ndarray, "..."]]


def read_tensors(path: epath.Path) -> Tensors:
    """A `.safetensors` file or one of PyTorch's, as float32."""
    reader = _read_safetensors if path.suffix == ".safetensors" else _read_pytorch
    try:
        tensors = reader(path)
    except CaitError:
        raise
    except Exception as error:  # Each parser has errors of its own.
        reason = str(error).partition("\n")[0]
        raise CaitError(
            f"Cannot read weights from {path}: {reason}. Download or copy the file again."
        ) from error
    return {name: np.asarray(tensor, np.float32) for name, tensor in tensors.items()}


def write_tensors(path: epath.Path, tensors: Mapping[str, Any]) -> None:
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    storage.write(path, safetensors.numpy.save(contiguous))


def require_exactly(tensors: Mapping[str, Any], expected: Mapping[str, Any], source: str) -> None:
    """Names each tensor that is missing, unknown or of another shape than `expected`."""
    faults = [f"{name} is missing" for name in expected if name not in tensors]
    for name, tensor in tensors.items():
        if name not in expected:
            faults.append(f"{name} is unknown")
        elif tensor.shape != expected[name].shape:
            faults.append(f"{name} has shape {tensor.shape}, not {expected[name].shape}")
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise CaitError(
            f"The tensors of {source} do not fit its architecture: {'; '.join(faults[:8])}{more}. "
            "Check that the weights and their config.json belong together."
        )


def _read_safetensors(path: epath.Path) -> dict[str, Any]:
    if storage.is_bucket(path):
        return safetensors.numpy.load(path.read_bytes())
    return safetensors.numpy.load_file(path)


def _read_pytorch(path: epath.Path) -> dict[str, Any]:
    try:
        import torch
    except ImportError:
        raise CaitError(
            f"Reading {path.name} needs PyTorch: pip install torch, "
            "or load the same weights from a .safetensors file or by their Hub name."
        ) from None
    with path.open("rb") as file:
        saved = torch.load(file, map_location="cpu", weights_only=True)
    tensors = saved.get("model", saved.get("state_dict", saved))
    return {name.removeprefix("module."): value.float().numpy() for name, value in tensors.items()}
