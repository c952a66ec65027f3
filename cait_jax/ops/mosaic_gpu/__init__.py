"""Talking-heads attention as Mosaic GPU kernels for Hopper. docs/attention.md has the design."""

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
    first, first_bias, second, second_bias = (x.astype(jnp.float32) for x in mixing)

    # The output is a sum over the softmax's heads, so it can be found a group at a time.
    def share(start: int) -> Output:
        group = slice(start, start + MOST_HEADS)
        maps = HeadMixing(
            first[:, group], first_bias[group], second[group], second_bias * (not start)
        )
        return _attend(packed, maps, interpret)

    return sum(map(share, range(MOST_HEADS, heads, MOST_HEADS)), share(0))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _attend(qkv: Packed, mixing: HeadMixing, interpret: Any) -> Output:
    return _forward(qkv, mixing, interpret)[0]


@functools.partial(jax.jit, static_argnums=2)
def _run_forward(qkv: Packed, mixing: HeadMixing, interpret: Any) -> tuple[Output, Array]:
    return forward(Plan.of(qkv.shape[1], mixing, interpret), qkv, mixing)


def _forward(qkv: Packed, mixing: HeadMixing, interpret: Any) -> tuple[Output, Any]:
    out, log_norms = _run_forward(qkv, mixing, interpret)
    return out, (qkv, mixing, log_norms)


@functools.partial(jax.jit, static_argnums=0)
def _backward(interpret: Any, saved: Any, d_out: Output) -> tuple[Packed, HeadMixing]:
    qkv, mixing, log_norms = saved
    plan = Plan.of(qkv.shape[1], mixing, interpret)
    if not plan.crowded or plan.value_heads <= SPARE_HEADS:
        return backward(plan, qkv, mixing, log_norms, d_out)

    # Each value head makes its own part of the output, so they too can go a group at a time.
    def add_group(total: Any, start: Array) -> tuple[Any, None]:
        def some(x: Array, axis: int, offset: int = 0) -> Array:
            return jax.lax.dynamic_slice_in_dim(x, offset + start, SPARE_HEADS, axis)

        def select(qkv: Packed, mixing: HeadMixing) -> tuple[Packed, HeadMixing]:
            qk = 2 * plan.key_heads
            return jnp.concatenate([qkv[:, :, :qk], some(qkv, 2, qk)], axis=2), mixing._replace(
                weights_kernel=some(mixing.weights_kernel, 1),
                weights_bias=some(mixing.weights_bias, 0),
            )

        group, scatter = jax.vjp(select, qkv, mixing)
        gradients = _backward(interpret, (*group, log_norms), some(d_out, 2))
        return jax.tree.map(jnp.add, total, scatter(gradients)), None

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (qkv, mixing))
    d_qkv, d_mixing = jax.lax.scan(add_group, zeros, jnp.arange(0, plan.value_heads, SPARE_HEADS))[
        0
    ]
    return d_qkv.astype(qkv.dtype), d_mixing


_attend.defvjp(_forward, _backward)
