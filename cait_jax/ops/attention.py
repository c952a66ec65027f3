"""The one entry point to talking-heads attention, and the choice of a back end for it."""

import importlib
import re

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cait_jax.errors import CaitError, require_choice
from cait_jax.ops.mixing import HeadMixing

# All but "auto" are modules of this package, imported when first used because Pallas is slow to.
IMPLEMENTATIONS = ("auto", "xla", "reference", "mosaic_gpu", "pallas_tpu")

# Where `mosaic_gpu` has been run, found right and found faster than XLA: see docs/attention.md.
_PROVEN_DEVICES = re.compile(r"\bH[12]00\b")
_PROVEN_TOKENS = {4: (196,), 8: (196, 576)}  # By number of heads.


def talking_heads_attention(
    qkv: Float[Array, "batch tokens 3 heads channels"],
    mixing: HeadMixing,
    *,
    implementation: str = "auto",
) -> Float[Array, "batch tokens heads channels"]:
    """Self-attention with a map across heads before and after the softmax.

    `qkv` holds the queries (not yet scaled), keys and values, as one projection produces them.
    Its type, bfloat16 or float32, is that of the matrix operands and of the result.
    """
    _, tokens, _, heads, channels = qkv.shape
    name = choose_implementation(
        implementation, tokens=tokens, heads=heads, channels=channels, dtype=qkv.dtype
    )
    return importlib.import_module(f"cait_jax.ops.{name}").attend(qkv, mixing)


def choose_implementation(
    name: str, *, tokens: int, heads: int, channels: int, dtype: DTypeLike
) -> str:
    """Resolves "auto", and checks that a named back end can serve this device and shape."""
    require_choice("model.attention", name, IMPLEMENTATIONS)
    if name == "auto":
        proven = _PROVEN_DEVICES.search(device_kind()) and tokens in _PROVEN_TOKENS.get(heads, ())
        return "mosaic_gpu" if proven and not _mosaic_gpu_lacks(heads, channels, dtype) else "xla"

    lack = None
    if name == "mosaic_gpu":
        lack = _mosaic_gpu_lacks(heads, channels, dtype)
    elif name == "pallas_tpu":
        lack = _pallas_tpu_lacks(tokens, heads * channels, dtype)
    if lack:
        raise CaitError(f"The {name} attention kernel needs {lack}. Set model.attention to auto.")
    return name


def device_kind() -> str:
    """The kind of device being compiled for: the mesh's, which need not be present, or our own."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device or jax.local_devices()[0]).device_kind


def _mosaic_gpu_lacks(heads: int, channels: int, dtype: DTypeLike) -> str | None:
    if not re.search(r"\bG?H\d{2,3}\b", device_kind()):
        return f"a Hopper GPU, such as an H100, and this device is {device_kind()!r}"
    if heads not in (4, 6, 8, 16) or channels != 48:
        return f"4, 6, 8 or 16 heads of 48 channels, and this model has {heads} of {channels}"
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"precision bfloat16, not {jnp.dtype(dtype)}"
    if jax.__version_info__ < (0, 11, 2):
        return f"JAX 0.11.2 or newer, and this is {jax.__version__}"
    return None


def _pallas_tpu_lacks(tokens: int, width: int, dtype: DTypeLike) -> str | None:
    if not device_kind().startswith("TPU"):
        return f"a TPU, and this device is {device_kind()!r}"
    from cait_jax.ops.pallas_tpu import memory_needed

    mebibytes = memory_needed(tokens, width, dtype) // 2**20
    capacity = 16 if re.match(r"TPU v[234]", device_kind()) else 64
    if mebibytes >= capacity:
        return (
            f"about {mebibytes} MiB of vector memory for {tokens} tokens of width {width}, "
            f"and can count on {capacity} in a {device_kind()}"
        )
    return None
