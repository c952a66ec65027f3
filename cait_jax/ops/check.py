"""Checks each attention back end that this device can run against the reference, and times it."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cait_jax.errors import CaitError
from cait_jax.ops import reference
from cait_jax.ops.attention import (
    IMPLEMENTATIONS,
    choose_implementation,
    device_kind,
    talking_heads_attention,
)
from cait_jax.ops.mixing import HeadMixing
from cait_jax.ops.precision import operand_dtype

Attend = Callable[[Array, HeadMixing], Array]
Problem = tuple[
    Float[Array, "batch tokens 3 heads channels"],
    HeadMixing,
    Float[Array, "batch tokens heads channels"],  # The gradient of the output.
]

SHAPES = ((4, 196), (8, 196), (6, 576), (8, 576), (16, 784))  # Heads and tokens.
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2}  # On the norm of the error over that of the truth.
_CHANNELS = 48
_SECONDS_PER_TIMING = 0.2


def check_backends(shapes: Sequence[tuple[int, int]] = SHAPES) -> bool:
    """Prints a table, and returns whether every back end was right."""
    dtype = operand_dtype("auto")
    print(f"Talking-heads attention on {device_kind()} in {dtype}, JAX {jax.__version__}")
    print("heads  tokens  batch  back end     error  forward ms  with backward ms")
    all_right = True
    for heads, tokens in shapes:
        batch = 2 if jax.default_backend() == "cpu" else max(2, 2 ** round(math.log2(3e4 / tokens)))
        problem = random_problem(batch, tokens, heads, dtype)
        sample = random_problem(2, tokens, heads, dtype)
        for name in _available(tokens, heads, dtype):
            attend = functools.partial(talking_heads_attention, implementation=name)
            error = np.max(list(errors(attend, sample).values()))
            right = bool(error < TOLERANCE[dtype.name])
            forward = _milliseconds(attend, *problem[:2])
            both = _milliseconds(functools.partial(with_gradients, attend), *problem)
            print(
                f"{heads:5}  {tokens:6}  {batch:5}  {name:10}  {error:6.4f}  {forward:10.3f}  "
                f"{both:16.3f}  {'ok' if right else 'WRONG'}",
                flush=True,
            )
            all_right &= right
    return all_right


def random_problem(
    batch: int, tokens: int, heads: int, dtype: DTypeLike, channels: int = _CHANNELS
) -> Problem:
    """Inputs in which every term matters: logits of unit variance, and full, unequal maps."""
    generator = np.random.default_rng(0)

    def normal(*shape: int, scale: float = 1.0, dtype: DTypeLike = jnp.float32) -> Array:
        return jnp.asarray((generator.standard_normal(shape, np.float32) * scale).astype(dtype))

    mixing = HeadMixing(
        logits_kernel=normal(heads, heads, scale=heads**-0.5),
        logits_bias=normal(heads),
        weights_kernel=normal(heads, heads, scale=heads**-0.5),
        weights_bias=normal(heads, scale=1 / tokens),
    )
    qkv = normal(batch, tokens, 3, heads, channels, dtype=dtype)
    return qkv, mixing, normal(batch, tokens, heads, channels, dtype=dtype)


def errors(attend: Attend, problem: Problem) -> dict[str, float]:
    """The relative error of the output and of each gradient."""
    found, truth = (
        _by_name(*jax.jit(functools.partial(with_gradients, function))(*problem))
        for function in (attend, reference.attend)
    )
    sizes = {name: np.linalg.norm(array) for name, array in truth.items()}
    sizes["logits_bias"] = sizes["logits_kernel"]  # It cancels in the softmax: its truth is zero.
    return {name: float(np.linalg.norm(found[name] - truth[name]) / sizes[name]) for name in truth}


def with_gradients(attend: Attend, qkv: Array, mixing: HeadMixing, d_out: Array) -> Any:
    out, backward = jax.vjp(attend, qkv, mixing)
    return out, *backward(d_out)


def _by_name(out: Array, d_qkv: Array, d_mixing: HeadMixing) -> dict[str, np.ndarray]:
    d_q, d_k, d_v = np.moveaxis(np.asarray(d_qkv), 2, 0)
    arrays = {"out": out, "q": d_q, "k": d_k, "v": d_v, **d_mixing._asdict()}
    return {name: np.asarray(array).astype(np.float64) for name, array in arrays.items()}


def _available(tokens: int, heads: int, dtype: DTypeLike) -> list[str]:
    def serves(name: str) -> bool:
        try:
            choose_implementation(name, tokens=tokens, heads=heads, channels=_CHANNELS, dtype=dtype)
        except CaitError:
            return False
        return True

    return [name for name in IMPLEMENTATIONS if name not in ("auto", "reference") and serves(name)]


def _milliseconds(function: Callable[..., Any], *arguments: Any) -> float:
    """The mean over calls queued back to back, so that the device does not wait for Python."""
    compiled = jax.jit(function)

    def seconds_per_call(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = compiled(*arguments)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    seconds_per_call(1)
    return 1e3 * seconds_per_call(min(100, math.ceil(_SECONDS_PER_TIMING / seconds_per_call(1))))
