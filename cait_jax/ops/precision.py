"""Which type the operands of matrix products have. Everything else is float32."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp

PRECISIONS = ("auto", "float32", "bfloat16")


def operand_dtype(precision: str) -> jnp.dtype:
    """`auto` is bfloat16 wherever the hardware multiplies it natively."""
    if precision == "auto":
        precision = "bfloat16" if _has_bfloat16() else "float32"
    return jnp.dtype(precision)


def product_precision(dtype: jnp.dtype) -> jax.lax.Precision | None:
    """GPUs and TPUs round float32 operands unless asked not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


@functools.cache
def _has_bfloat16() -> bool:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        cpuinfo = Path("/proc/cpuinfo")
        return cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()
    # Only NVIDIA's capabilities are numbers; bfloat16 arrived with 8.0.
    return not str(getattr(device, "compute_capability", "")).startswith(("5.", "6.", "7."))
