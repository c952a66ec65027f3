"""Attention without talking heads, and attention's weights for a few queries."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cait_jax.ops.mixing import HeadMixing


def standard_attention(
    qkv: Float[Array, "batch tokens 3 heads channels"],
) -> Float[Array, "batch tokens heads channels"]:
    q, k, v = jnp.unstack(qkv, axis=2)
    if jax.default_backend() == "cpu":  # It has no batched bfloat16 product on every JAX version.
        q, k, v = (part.astype(jnp.float32) for part in (q, k, v))
    with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else "default"):
        return jax.nn.dot_product_attention(q, k, v).astype(qkv.dtype)


def attention_weights(
    q: Float[Array, "batch queries heads channels"],
    k: Float[Array, "batch keys heads channels"],
    mixing: HeadMixing | None = None,
) -> Float[Array, "batch heads queries keys"]:
    """The softmax, in float32. With `mixing`, that of the mixed logits."""
    q, k = q.astype(jnp.float32), k.astype(jnp.float32)
    logits = jnp.einsum("bqhc,bkhc->bhqk", q, k, precision="highest") * q.shape[-1] ** -0.5
    if mixing is not None:
        logits = jnp.einsum("bhqk,hg->bgqk", logits, mixing.logits_kernel, precision="highest")
    return jax.nn.softmax(logits, axis=-1)
