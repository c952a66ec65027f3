"""The `xla` back end on a CPU: one image at a time, so that its attention tensor stays in cache.

Tokens are the last axis throughout. With a head's 48 channels there, a bfloat16 product would run
at the rate of float32. Only the inputs are kept for the backward pass.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cait_jax.ops.mixing import HeadMixing

Heads = Float[Array, "heads channels tokens"]
Scores = Float[Array, "heads queries keys"]

_WHOLE_UP_TO = 256  # Tokens. With more, the queries are taken in runs.
_LONGEST_RUN = 112


@jax.custom_vjp
def attend(
    qkv: Float[Array, "batch tokens 3 heads channels"], mixing: HeadMixing
) -> Float[Array, "batch tokens heads channels"]:
    def image(qkv: Array) -> Array:
        q, k, v = _tokens_last(qkv)

        def run(q: Heads) -> Heads:
            _, softmax = _softmax(q, k, mixing)
            return _sum_over_keys(_mix(softmax, mixing.weights_kernel, v.dtype), v)

        y = _join(jax.lax.map(run, _runs(q)), like=q) + _bias_term(mixing, v)
        return _tokens_first(y, qkv.dtype)

    return jax.lax.map(image, qkv)


def _backward(saved: tuple[Array, HeadMixing], dy: Array) -> tuple[Array, HeadMixing]:
    qkv, mixing = saved
    scale = qkv.shape[-1] ** -0.5

    def image(arrays: tuple[Array, Array]) -> tuple[Array, HeadMixing]:
        (q, k, v), dy = map(_tokens_last, arrays)

        def run(sums: Any, arrays: tuple[Heads, Heads]) -> tuple[Any, Heads]:
            q, dy = arrays
            scores, softmax = _softmax(q, k, mixing)
            weights = _mix(softmax, mixing.weights_kernel, v.dtype)
            d_weights = _scores(dy, v)
            d_softmax = _mix(d_weights, mixing.weights_kernel.T)
            mean = _written((softmax * d_softmax).sum(axis=-1, keepdims=True))
            d_logits = _written(softmax * (d_softmax - mean))
            d_scores = _mix(d_logits, scale * mixing.logits_kernel.T, q.dtype)
            terms = (
                _sum_over_queries(d_scores, q),
                _sum_over_queries(weights, dy),
                _pairs(scores, d_logits),
                _pairs(softmax, d_weights),
            )
            return jax.tree.map(jnp.add, sums, terms), _sum_over_keys(d_scores, k)

        zeros = tuple(jnp.zeros(x.shape) for x in (k, v, *[mixing.logits_kernel] * 2))
        (dk, dv, d_first, d_second), dq = jax.lax.scan(run, zeros, (_runs(q), _runs(dy)))
        d_qkv = jnp.stack([_join(dq, like=q), dk, dv + _bias_term(mixing, dy)])
        d_bias = (_total(dy) * _total(v)).sum(axis=(1, 2))
        d_mixing = HeadMixing(scale * d_first, jnp.zeros_like(d_bias), d_second, d_bias)
        return _tokens_first(d_qkv, qkv.dtype), d_mixing

    d_qkv, d_mixing = jax.lax.map(image, (qkv, dy))
    return d_qkv, jax.tree.map(lambda x: x.sum(axis=0), d_mixing)


attend.defvjp(lambda qkv, mixing: (attend(qkv, mixing), (qkv, mixing)), _backward)


def _softmax(q: Heads, k: Heads, mixing: HeadMixing) -> tuple[Scores, Scores]:
    """q·k, and the softmax of its mixture, in which the first bias cancels."""
    scores = _scores(q, k)
    logits = _mix(scores, mixing.logits_kernel * q.shape[1] ** -0.5)
    powers = _written(jnp.exp(logits - _written(logits.max(axis=-1, keepdims=True))))
    return scores, _written(powers * _written(1 / powers.sum(axis=-1, keepdims=True)))


def _bias_term(mixing: HeadMixing, x: Heads) -> Float[Array, "heads channels 1"]:
    """The second bias adds the same weight to every pair of tokens."""
    return mixing.weights_bias[:, None, None] * _total(x)


def _total(x: Heads) -> Float[Array, "heads channels 1"]:
    return x.sum(axis=-1, keepdims=True, dtype=jnp.float32)


def _scores(by_query: Heads, by_key: Heads) -> Scores:
    return _product(_written(by_query.swapaxes(1, 2)), by_key, 1)


def _sum_over_keys(weights: Scores, x: Heads) -> Heads:
    return _product(x, weights, 2)


def _sum_over_queries(weights: Scores, x: Heads) -> Heads:
    return _product(x, weights, 1)


def _product(a: Array, b: Array, axis: int) -> Array:
    """For each head, contracts the last axis of `a` with `axis` of `b`."""
    axes = ((2,), (axis,)), ((0,), (0,))
    return _written(jax.lax.dot_general(a, b, axes, preferred_element_type=jnp.float32))


def _mix(x: Scores, kernel: Float[Array, "heads heads"], dtype: Any = jnp.float32) -> Scores:
    y = _written(jnp.dot(kernel.T, x.reshape(len(x), -1)).reshape(x.shape))
    return _written(y.astype(dtype))


def _pairs(x: Scores, y: Scores) -> Float[Array, "heads heads"]:
    """A map's gradient. A matrix product with so small a result is no faster, and allocates."""
    return (x.reshape(len(x), 1, -1) * y.reshape(1, len(y), -1)).sum(axis=-1)


def _tokens_last(x: Float[Array, "tokens *rest"]) -> Float[Array, "*rest tokens"]:
    return _written(_written(x.reshape(len(x), -1)).T).reshape(*x.shape[1:], len(x))


def _tokens_first(x: Float[Array, "*rest tokens"], dtype: Any) -> Float[Array, "tokens *rest"]:
    matrix = _written(x.reshape(-1, x.shape[-1]).astype(dtype))
    return _written(matrix.T).reshape(x.shape[-1], *x.shape[:-1])


def _runs(x: Heads) -> Float[Array, "runs heads channels queries"]:
    """Equal runs of queries. Those added to fill the last have no gradient, and so no effect."""
    tokens = x.shape[-1]
    count = 1 if tokens <= _WHOLE_UP_TO else math.ceil(tokens / _LONGEST_RUN)
    x = jnp.pad(x, ((0, 0), (0, 0), (0, -tokens % count)))
    return jnp.moveaxis(x.reshape(*x.shape[:2], count, -1), 2, 0)


def _join(runs: Float[Array, "runs heads channels queries"], like: Heads) -> Heads:
    return jnp.moveaxis(runs, 0, 2).reshape(*like.shape[:2], -1)[..., : like.shape[-1]]


def _written(x: Array) -> Array:
    """Has XLA write `x` out, row by row: each step here is faster alone than fused with the next.

    Without the added axis a transpose would stay a view, which no bfloat16 product accepts.
    """
    return jax.lax.optimization_barrier(x[None])[0]
