"""Talking-heads attention as Pallas kernels for TPUs.

Talking heads is multi-query attention at the model's full width. For each softmax head, scale the
queries' channels by the first map, attend with all channels of the keys and values, and scale the
result's channels by the second map. Both mixings thus run on the matrix unit, and no array is cut
into heads, which at 48 channels would fill three eighths of a vector register.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cait_jax.ops.mixing import HeadMixing
from cait_jax.ops.precision import product_precision

Ref = Any
Tokens = Float[Array, "batch padded_tokens padded_width"]
Scales = Float[Array, "heads 1 padded_width"]

_LANES = 128
_QUERIES = 128  # Per step of the grid. All of an image's keys and values stay on chip.


def attend(
    qkv: Float[Array, "batch tokens 3 heads channels"], mixing: HeadMixing, interpret: Any = False
) -> Float[Array, "batch tokens heads channels"]:
    """`interpret` is for running without a TPU: Pallas's `InterpretParams`."""
    batch, tokens, _, heads, channels = qkv.shape
    width = heads * channels
    token_padding, width_padding = (0, -tokens % _LANES), (0, -width % _LANES)

    def per_channel(kernel: Float[Array, "softmax_heads heads"]) -> Scales:
        scales = jnp.repeat(kernel.astype(jnp.float32), channels, axis=1)
        return jnp.pad(scales, ((0, 0), width_padding))[:, None]

    q, k, v = (
        jnp.pad(x.reshape(batch, tokens, width), ((0, 0), token_padding, width_padding))
        for x in jnp.unstack(qkv, axis=2)
    )
    before = per_channel(mixing.logits_kernel.T * channels**-0.5)
    out = _multi_query(tokens, interpret, q, k, v, before, per_channel(mixing.weights_kernel))
    out = out[:, :tokens, :width].reshape(batch, tokens, heads, channels)
    # The first bias cancels in the softmax, and the second adds a multiple of the sum of values.
    values = qkv[:, :, 2].sum(axis=1, keepdims=True, dtype=jnp.float32)
    return (out + mixing.weights_bias[None, None, :, None] * values).astype(qkv.dtype)


def memory_needed(tokens: int, width: int, dtype: DTypeLike) -> int:
    """An estimate of the bytes of vector memory that the backward kernel, the larger, takes."""
    tokens, width = (pl.cdiv(size, _LANES) * _LANES for size in (tokens, width))
    # Keys, values and their float32 gradients, all double-buffered, and two products as large.
    whole_image = tokens * width * (4 * jnp.dtype(dtype).itemsize + 6 * 4)
    return whole_image + _QUERIES * (6 * tokens + 10 * width) * 4


def _dot(a: Array, b: Array, axes: tuple[int, int]) -> Array:
    dimensions = (((axes[0],), (axes[1],)), ((), ()))
    return lax.dot_general(
        a, b, dimensions, product_precision(a.dtype), preferred_element_type=jnp.float32
    )


def _scaled(x: Float[Array, "queries width"], scales: Float[Array, "1 width"]) -> Array:
    return (x.astype(jnp.float32) * scales).astype(x.dtype)


def _probabilities(tokens: int, q: Array, k: Array) -> Float[Array, "queries keys"]:
    logits = _dot(q, k, (1, 1))
    logits = jnp.where(lax.broadcasted_iota(jnp.int32, logits.shape, 1) < tokens, logits, -jnp.inf)
    terms = jnp.exp(logits - logits.max(axis=1, keepdims=True))
    return terms * (1 / terms.sum(axis=1, keepdims=True))


def _forward_kernel(tokens: int, q: Ref, k: Ref, v: Ref, before: Ref, after: Ref, out: Ref) -> None:
    def add_head(head: Array, total: Array) -> Array:
        p = _probabilities(tokens, _scaled(q[...], before[head]), k[...])
        return total + _dot(p.astype(v.dtype), v[...], (1, 0)) * after[head]

    total = lax.fori_loop(0, before.shape[0], add_head, jnp.zeros(out.shape, jnp.float32))
    out[...] = total.astype(out.dtype)


def _backward_kernel(tokens: int, inputs: list[Ref], d_out: Ref, gradients: list[Ref]) -> None:
    q, k, v, before, after = inputs
    d_q, d_k, d_v, d_before, d_after = gradients

    @pl.when(pl.program_id(1) == 0)
    def _() -> None:
        for summed_over_queries in (d_k, d_v, d_before, d_after):
            summed_over_queries[...] = jnp.zeros(summed_over_queries.shape, jnp.float32)

    def add_head(head: Array, total: Array) -> Array:
        scaled_q = _scaled(q[...], before[head])
        p = _probabilities(tokens, scaled_q, k[...])
        d_scaled_v = _dot(p.astype(v.dtype), d_out[...], (0, 0))
        d_v[...] += d_scaled_v * after[head]
        d_after[head] += (d_scaled_v * v[...].astype(jnp.float32)).sum(axis=0, keepdims=True)

        d_p = _dot(_scaled(d_out[...], after[head]), v[...], (1, 1))
        d_logits = (p * (d_p - (p * d_p).sum(axis=1, keepdims=True))).astype(q.dtype)
        d_k[...] += _dot(d_logits, scaled_q, (0, 0))
        d_scaled_q = _dot(d_logits, k[...], (1, 0))
        d_before[head] += (d_scaled_q * q[...].astype(jnp.float32)).sum(axis=0, keepdims=True)
        return total + d_scaled_q * before[head]

    total = lax.fori_loop(0, before.shape[0], add_head, jnp.zeros(d_q.shape, jnp.float32))
    d_q[...] = total.astype(d_q.dtype)


def _blocks(q: Tokens, scales: Scales) -> tuple[pl.BlockSpec, pl.BlockSpec, pl.BlockSpec]:
    """What a step of the grid sees of the queries, of the keys or values, and of the scales."""
    _, padded_tokens, width = q.shape
    return (
        pl.BlockSpec((None, _QUERIES, width), lambda image, tile: (image, tile, 0)),
        pl.BlockSpec((None, padded_tokens, width), lambda image, _: (image, 0, 0)),
        pl.BlockSpec(scales.shape, lambda *_: (0, 0, 0)),
    )


def _launch(kernel: Callable[..., None], q: Tokens, **specs: Any) -> Callable[..., Any]:
    batch, padded_tokens, width = q.shape
    params = pltpu.CompilerParams(
        dimension_semantics=("parallel", "arbitrary"),
        vmem_limit_bytes=max(memory_needed(padded_tokens, width, q.dtype), 16 * 2**20),
    )
    return pl.pallas_call(
        kernel, grid=(batch, padded_tokens // _QUERIES), compiler_params=params, **specs
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _multi_query(
    tokens: int, interpret: Any, q: Tokens, k: Tokens, v: Tokens, before: Scales, after: Scales
) -> Tokens:
    tile, image, scales = _blocks(q, before)
    return _launch(
        functools.partial(_forward_kernel, tokens),
        q,
        in_specs=[tile, image, image, scales, scales],
        out_specs=tile,
        out_shape=jax.ShapeDtypeStruct(q.shape, q.dtype),
        interpret=interpret,
        name="talking_heads_forward",
    )(q, k, v, before, after)


def _multi_query_backward(
    tokens: int, interpret: Any, inputs: list[Array], d_out: Tokens
) -> tuple[Array, ...]:
    q, _, _, before, _ = inputs
    tile, image, scales = _blocks(q, before)
    # Each image has its own sums, so that a chip's two cores can take different images.
    image_scales = pl.BlockSpec((None, *before.shape), lambda image, _: (image, 0, 0, 0))
    d_tokens = jax.ShapeDtypeStruct(q.shape, jnp.float32)
    d_scales = jax.ShapeDtypeStruct((len(q), *before.shape), jnp.float32)
    d_q, d_k, d_v, d_before, d_after = _launch(
        lambda inputs, d_out, *gradients: _backward_kernel(tokens, inputs, d_out, list(gradients)),
        q,
        in_specs=[[tile, image, image, scales, scales], tile],
        out_specs=[tile, image, image, image_scales, image_scales],
        out_shape=[jax.ShapeDtypeStruct(q.shape, q.dtype), d_tokens, d_tokens, d_scales, d_scales],
        interpret=interpret,
        name="talking_heads_backward",
    )(inputs, d_out)
    return d_q, d_k.astype(q.dtype), d_v.astype(q.dtype), d_before.sum(axis=0), d_after.sum(axis=0)


_multi_query.defvjp(
    lambda *arguments: (_multi_query(*arguments), list(arguments[2:])), _multi_query_backward
)
