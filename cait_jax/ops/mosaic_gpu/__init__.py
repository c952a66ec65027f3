"""Talking-heads attention as Mosaic GPU kernels for Hopper. docs/attention.md has the design."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cait_jax.ops.mixing import HeadMixing
from cait_jax.ops.mosaic_gpu.backward import backward
from cait_jax.ops.mosaic_gpu.forward import forward
from cait_jax.ops.mosaic_gpu.plan import MOST_HEADS, SPARE_HEADS, Plan

Packed = Float[Array, "batch tokens all_heads channels"]  # Queries, then keys, then values.
Output = Float[Array, "batch tokens heads channels"]


def attend(
    qkv: Float[Array, "batch tokens 3 heads channels"], mixing: HeadMixing, interpret: Any = None
) -> Output:
    """`interpret` is for running without a GPU: Pallas's `InterpretGPUParams`."""
    batch, tokens, _, heads, channels = qkv.shape
    packed = qkv.reshape(batch, tokens, 3 * heads, channels)
    mixing = jax.tree.map(lambda x: x.astype(jnp.float32), mixing)

    # The output is a sum over the softmax's heads, so it can be found a group at a time.
    first, *rest = (
        _attend(interpret, packed, _for_softmax_heads(mixing, start))
        for start in range(0, heads, MOST_HEADS)
    )
    return sum(rest, first)


def _for_softmax_heads(mixing: HeadMixing, start: int) -> HeadMixing:
    group = slice(start, start + MOST_HEADS)
    return HeadMixing(
        mixing.logits_kernel[:, group],
        mixing.logits_bias[group],
        mixing.weights_kernel[group],
        mixing.weights_bias if start == 0 else jnp.zeros_like(mixing.weights_bias),
    )


def _for_value_heads(start: Array, qkv: Packed, mixing: HeadMixing) -> tuple[Packed, HeadMixing]:
    qk, v = jnp.split(qkv, [2 * len(mixing.logits_kernel)], axis=2)
    mixing = mixing._replace(
        weights_kernel=_value_heads(start, mixing.weights_kernel, axis=1),
        weights_bias=_value_heads(start, mixing.weights_bias, axis=0),
    )
    return jnp.concatenate([qk, _value_heads(start, v, axis=2)], axis=2), mixing


def _value_heads(start: Array, x: Array, axis: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(x, start, SPARE_HEADS, axis)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(interpret: Any, qkv: Packed, mixing: HeadMixing) -> Output:
    return _forward(interpret, qkv, mixing)[0]


def _forward(interpret: Any, qkv: Packed, mixing: HeadMixing) -> tuple[Output, Any]:
    out, log_norms = forward(Plan.of(qkv.shape[1], mixing, interpret), qkv, mixing)
    # Else XLA runs the kernel a second time, to write straight into the scan's saved arrays.
    out, log_norms = jax.lax.optimization_barrier((out, log_norms))
    return out, (qkv, mixing, log_norms)


def _backward(interpret: Any, saved: Any, d_out: Output) -> tuple[Packed, HeadMixing]:
    qkv, mixing, log_norms = saved
    plan = Plan.of(qkv.shape[1], mixing, interpret)
    if not plan.crowded:
        return backward(plan, qkv, mixing, log_norms, d_out)

    # Each value head makes its own part of the output, so they too can go a group at a time.
    def add_group(total: Any, start: Array) -> tuple[Any, None]:
        group, scatter = jax.vjp(functools.partial(_for_value_heads, start), qkv, mixing)
        smaller = dataclasses.replace(plan, value_heads=SPARE_HEADS)
        gradients = backward(smaller, *group, log_norms, _value_heads(start, d_out, axis=2))
        return jax.tree.map(jnp.add, total, scatter(gradients)), None

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (qkv, mixing))
    starts = jnp.arange(0, plan.value_heads, SPARE_HEADS)
    (d_qkv, d_mixing), _ = jax.lax.scan(add_group, zeros, starts)
    return d_qkv.astype(qkv.dtype), d_mixing


_attend.defvjp(_forward, _backward)
