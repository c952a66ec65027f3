"""The token-wise operations, written to keep little for the backward pass."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cait_jax.ops.precision import product_precision

NORM_EPSILON = 1e-6


def per_channel(
    vector: Float[Array, "*#channels"], like: Float[Array, "... channels"]
) -> Float[Array, "... channels"]:
    """Broadcasts a vector or a scalar over the leading axes of `like`."""
    return jnp.broadcast_to(vector, like.shape)


def linear(
    x: Float[Array, "*leading inputs"],
    kernel: Float[Array, "inputs outputs"],
    bias: Float[Array, " outputs"],
    dtype: jnp.dtype,
) -> Float[Array, "*leading outputs"]:
    """`x @ kernel + bias`, with operands and result in `dtype`."""
    return _affine(x.astype(dtype), kernel.astype(dtype), bias)


@jax.custom_vjp
def _affine(x: Array, kernel: Array, bias: Array) -> Array:
    def summed_in(dtype: DTypeLike) -> Array:
        y = _product(_rows(x), kernel, (1, 0), dtype) + bias.astype(dtype)[None]
        return y.astype(x.dtype)

    # A CPU is faster if it rounds in whatever reads the result; a GPU, if in the product itself.
    y = jax.lax.platform_dependent(
        cpu=lambda: summed_in(jnp.float32), default=lambda: summed_in(x.dtype)
    )
    return y.reshape(*x.shape[:-1], len(bias))


def _affine_backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array, Array]:
    (x, kernel), dy = saved, _rows(dy)
    dx = _product(dy, kernel, (1, 1)).reshape(x.shape)
    return dx, _product(_rows(x), dy, (0, 0)), dy.sum(axis=0, dtype=jnp.float32)


_affine.defvjp(lambda x, kernel, bias: (_affine(x, kernel, bias), (x, kernel)), _affine_backward)


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _product(
    a: Array, b: Array, contracted: tuple[int, int], result: DTypeLike | None = None
) -> Array:
    """Autodiff would spell these with transposes, which halve a CPU's bfloat16 rate."""
    axes = (contracted[:1], contracted[1:]), ((), ())
    return jax.lax.dot_general(a, b, axes, product_precision(a.dtype), result)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def standardize(x: Float[Array, "*shape"], dtype: jnp.dtype) -> Float[Array, "*shape"]:
    """LayerNorm without its scale and bias, computed in float32 and returned in `dtype`.

    The backward pass works from the result, which the next layer keeps anyway.
    """
    return _standardize_forward(x, dtype)[0]


def _standardize_forward(x: Array, dtype: jnp.dtype) -> tuple[Array, tuple[Array, Array]]:
    centred = x - x.mean(-1, keepdims=True)
    inverse_std = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + NORM_EPSILON)
    y = (centred * inverse_std).astype(dtype)
    return y, (y, inverse_std)


def _standardize_backward(_: jnp.dtype, saved: tuple[Array, Array], dy: Array) -> tuple[Array]:
    y, inverse_std = saved
    y, dy = y.astype(jnp.float32), dy.astype(jnp.float32)
    return (inverse_std * (dy - dy.mean(-1, keepdims=True) - y * (dy * y).mean(-1, keepdims=True)),)


standardize.defvjp(_standardize_forward, _standardize_backward)


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The exact, erf form, computed in float32."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide / math.sqrt(2)))).astype(x.dtype)
