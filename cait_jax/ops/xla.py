"""Talking-heads attention in plain XLA operations, for any device.

Heads lead the attention tensor, so that each mixing is one small matrix product with no transpose.
The tensor is recomputed in the backward pass and never stored. With many tokens, a CPU takes the
form in `xla_cpu` instead.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from cait_jax.ops import xla_cpu
from cait_jax.ops.mixing import HeadMixing
from cait_jax.ops.precision import product_precision

Scores = Float[Array, "heads batch queries keys"]

_FEW_TOKENS = 64  # Up to here, the attention tensor is no larger than the other activations.


def attend(
    qkv: Float[Array, "batch tokens 3 heads channels"], mixing: HeadMixing
) -> Float[Array, "batch tokens heads channels"]:
    if qkv.shape[1] <= _FEW_TOKENS:
        return jax.lax.platform_dependent(qkv, mixing, cpu=_in_float32, default=_padded)
    by_platform = functools.partial(jax.lax.platform_dependent, cpu=xla_cpu.attend, default=_padded)
    return jax.checkpoint(by_platform, prevent_cse=False)(qkv, mixing)


def _in_float32(qkv: Array, mixing: HeadMixing) -> Array:
    """For products this small, a CPU's float32 costs less than converting."""
    return _attend(qkv.astype(jnp.float32), mixing).astype(qkv.dtype)


def _padded(qkv: Array, mixing: HeadMixing) -> Array:
    """Matrix units want multiples of 8. Left to itself, XLA pads the attention tensor each time."""
    tokens = qkv.shape[1]
    qkv = jnp.pad(qkv, ((0, 0), (0, -tokens % 8), (0, 0), (0, 0), (0, 0)))
    return _attend(qkv, mixing, real=jnp.arange(qkv.shape[1]) < tokens)[:, :tokens]


def _attend(
    qkv: Float[Array, "batch tokens 3 heads channels"],
    mixing: HeadMixing,
    real: Bool[Array, " tokens"] | None = None,
) -> Float[Array, "batch tokens heads channels"]:
    q, k, v = jnp.unstack(qkv.transpose(2, 3, 0, 1, 4))
    product = functools.partial(jnp.einsum, precision=product_precision(qkv.dtype))
    # The first bias cancels in the softmax, and the second adds a multiple of the sum of values.
    logits = _mix(product("hbqc,hbkc->hbqk", q, k), mixing.logits_kernel * q.shape[-1] ** -0.5)
    if real is not None:  # The padding's values are zero, so the second bias is safe from it.
        logits = jnp.where(real[None, None, None], logits, -jnp.inf)
    weights = jax.nn.softmax(logits.astype(jnp.float32)).astype(qkv.dtype)
    y = product("hbqk,hbkc->hbqc", _mix(weights, mixing.weights_kernel), v)
    total = v.sum(axis=2, keepdims=True, dtype=jnp.float32)
    y = y + mixing.weights_bias[:, None, None, None] * total
    return y.astype(qkv.dtype).transpose(1, 2, 0, 3)


@jax.custom_vjp
def _mix(x: Scores, kernel: Float[Array, "heads heads"]) -> Scores:
    precision = product_precision(x.dtype)
    y = jnp.dot(kernel.T.astype(x.dtype), x.reshape(len(x), -1), precision=precision)
    return y.reshape(x.shape)


def _mix_backward(saved: tuple[Scores, Array], dy: Scores) -> tuple[Scores, Array]:
    x, kernel = saved
    # As a matrix product with so small a result, this would be four times slower.
    pairs = x.reshape(len(x), 1, -1).astype(jnp.float32) * dy.reshape(1, len(x), -1)
    return _mix(dy, kernel.T), pairs.sum(axis=-1)


_mix.defvjp(lambda x, kernel: (_mix(x, kernel), (x, kernel)), _mix_backward)
