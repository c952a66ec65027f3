"""`jax.jit` with the compiler options that were measured to help. Nothing global is changed."""

from collections.abc import Callable
from typing import Any

import jax

# XLA stops at 256-bit vectors unless asked; GELU and the softmax run twice as fast on 512.
_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


def tuned_jit(function: Callable[..., Any], **arguments: Any) -> Any:
    """For outermost functions only: JAX refuses compiler options inside another `jit`."""
    return jax.jit(function, compiler_options=_OPTIONS, **arguments)
