"""Talking-heads attention as the paper writes it. Every back end is tested against this."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cait_jax.ops.mixing import HeadMixing


def attend(
    qkv: Float[Array, "batch tokens 3 heads channels"], mixing: HeadMixing
) -> Float[Array, "batch tokens heads channels"]:
    """Computes in float32 and returns the type of `qkv`."""
    q, k, v = jnp.unstack(qkv.astype(jnp.float32), axis=2)
    with jax.default_matmul_precision("highest"):
        logits = jnp.einsum("bqhc,bkhc->bqkh", q, k) * q.shape[-1] ** -0.5
        logits = logits @ mixing.logits_kernel + mixing.logits_bias[None, None, None]
        weights = jax.nn.softmax(logits, axis=2)
        weights = weights @ mixing.weights_kernel + mixing.weights_bias[None, None, None]
        return jnp.einsum("bqkh,bkhc->bqhc", weights, v).astype(qkv.dtype)
