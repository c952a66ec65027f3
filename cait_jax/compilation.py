"""`jax.jit` with the compiler options that were measured to help. Nothing global is changed."""

from collections.abc import Callable
from typing import Any

import jax

_OPTIONS = {
    # XLA stops at 256-bit vectors unless asked; GELU and the softmax run twice as fast on 512.
    "xla_cpu_prefer_vector_width": 512,
    # cuBLAS is as fast on these products, and spares a minute of tuning.
    "xla_gpu_enable_triton_gemm": False,
}


def tuned_jit(function: Callable[..., Any], **arguments: Any) -> Any:
    """For outermost functions only: JAX refuses compiler options inside another `jit`."""
    return jax.jit(function, compiler_options=_OPTIONS, **arguments)
