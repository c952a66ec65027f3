"""Checks each attention back end that this device can run against the reference, and times it."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cait_jax.compilation import tuned_jit
from cait_jax.errors import CaitError
from cait_jax.ops import attention, reference
from cait_jax.ops.mixing import HeadMixing
from cait_jax.ops.precision import operand_dtype

SHAPES = (*itertools.product((4, 6, 8, 16), (196, 576)), (16, 784))  # The paper's heads and tokens.
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2}  # On the norm of the error over that of the truth.
_CHANNELS = 48
_TOKENS_PER_BATCH = 60_000  # Enough that an accelerator does not wait for Python.
_SECONDS_PER_TIMING = 0.2

Attend = Callable[[Array, HeadMixing], Array]


class Problem(NamedTuple):
    qkv: Float[Array, "batch tokens 3 heads channels"]
    mixing: HeadMixing
    d_out: Float[Array, "batch tokens heads channels"]


def check_backends(shapes: Sequence[tuple[int, int]] = SHAPES) -> bool:
    """Prints a table, and returns whether every back end was right."""
    dtype = operand_dtype("auto")
    print(f"Talking-heads attention on {attention.device_kind()}, {dtype}, JAX {jax.__version__}")
    rows = []
    with ThreadPoolExecutor() as pool:  # Compiling takes most of the time, so it is done at once.
        for heads, tokens in shapes:
            sample = random_problem(2, tokens, heads, dtype)
            truth, problem = _truth(sample), _repeated(sample)
            for name in _available(tokens, heads, dtype):
                attend = functools.partial(attention.talking_heads_attention, implementation=name)
                forward = tuned_jit(attend).lower(*problem[:2])
                both = tuned_jit(functools.partial(with_gradients, attend)).lower(*problem)
                programs = pool.submit(forward.compile), pool.submit(both.compile)
                rows.append((name, problem, truth, programs))

    print("heads  tokens  batch  back end     error  forward ms  with backward ms")
    all_right = True
    for name, problem, truth, programs in rows:
        run_forward, run_both = (program.result() for program in programs)
        error = np.max(list(_errors(run_both(*problem), truth).values()))
        right = bool(error < TOLERANCE[dtype.name])
        times = _milliseconds(run_forward, *problem[:2]), _milliseconds(run_both, *problem)
        batch, tokens, heads, _ = problem.d_out.shape
        print(
            f"{heads:5}  {tokens:6}  {batch:5}  {name:10}  {error:6.4f}  {times[0]:10.3f}  "
            f"{times[1]:16.3f}  {'ok' if right else 'WRONG'}",
            flush=True,
        )
        all_right &= right
    return all_right


def random_problem(batch: int, tokens: int, heads: int, dtype: DTypeLike) -> Problem:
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
    qkv = normal(batch, tokens, 3, heads, _CHANNELS, dtype=dtype)
    return Problem(qkv, mixing, normal(batch, tokens, heads, _CHANNELS, dtype=dtype))


def with_gradients(attend: Attend, qkv: Array, mixing: HeadMixing, d_out: Array) -> Any:
    """The output, and the gradients of `qkv` and `mixing`."""
    out, backward = jax.vjp(attend, qkv, mixing)
    return out, *backward(d_out)


def errors(attend: Attend, problem: Problem) -> dict[str, float]:
    """The relative error of the output and of each gradient."""
    truth = _truth(problem)
    return _errors(jax.jit(functools.partial(with_gradients, attend))(*problem), truth)


def _truth(problem: Problem) -> Any:
    """From the host's processor, which compiles at once, unless JAX_PLATFORMS leaves it out."""
    with contextlib.suppress(RuntimeError):
        problem = jax.device_put(problem, jax.local_devices(backend="cpu")[0])
    return jax.device_get(_reference_with_gradients(*problem))


_reference_with_gradients = jax.jit(functools.partial(with_gradients, reference.attend))


def _repeated(sample: Problem) -> Problem:
    """A batch large enough to time, whose true results follow from the sample's."""
    images, tokens, *_ = sample.qkv.shape
    copies = 2 ** max(0, round(math.log2(_TOKENS_PER_BATCH / (images * tokens))))
    copies = 1 if jax.default_backend() == "cpu" else copies
    qkv, d_out = (np.concatenate([np.asarray(x)] * copies) for x in (sample.qkv, sample.d_out))
    return Problem(jnp.asarray(qkv), sample.mixing, jnp.asarray(d_out))


def _errors(found: Any, truth: Any) -> dict[str, float]:
    """`found` may be for several copies of the images that `truth` is for."""
    images = len(truth[0])

    def by_name(out: Array, d_qkv: Array, d_mixing: HeadMixing) -> dict[str, np.ndarray]:
        d_q, d_k, d_v = np.moveaxis(np.asarray(d_qkv)[-images:], 2, 0)
        arrays = {"out": np.asarray(out)[-images:], "q": d_q, "k": d_k, "v": d_v}
        arrays |= {
            name: np.asarray(x) * images / len(out) for name, x in d_mixing._asdict().items()
        }
        return {name: array.astype(np.float64) for name, array in arrays.items()}

    found, truth = by_name(*found), by_name(*truth)
    sizes = {name: np.linalg.norm(array) for name, array in truth.items()}
    sizes["logits_bias"] = sizes["logits_kernel"]  # It cancels in the softmax: its truth is zero.
    return {name: float(np.linalg.norm(found[name] - truth[name]) / sizes[name]) for name in truth}


def _available(tokens: int, heads: int, dtype: DTypeLike) -> list[str]:
    def serves(name: str) -> bool:
        shape = {"tokens": tokens, "heads": heads, "channels": _CHANNELS}
        try:
            attention.choose_implementation(name, dtype=dtype, **shape)
        except CaitError:
            return False
        return True

    return [n for n in attention.IMPLEMENTATIONS if n not in ("auto", "reference") and serves(n)]


def _milliseconds(function: Callable[..., Any], *arguments: Any) -> float:
    """The mean over calls queued back to back."""

    def seconds_per_call(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*arguments)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    seconds_per_call(1)
    return 1e3 * seconds_per_call(min(30, math.ceil(_SECONDS_PER_TIMING / seconds_per_call(1))))
