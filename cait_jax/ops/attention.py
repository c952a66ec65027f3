"""The one entry point to talking-heads attention."""

from jaxtyping import Array, Float

from cait_jax.ops import reference, xla
from cait_jax.ops.mixing import HeadMixing

IMPLEMENTATIONS = ("auto", "xla", "reference")


def talking_heads_attention(
    qkv: Float[Array, "batch tokens 3 heads channels"],
    mixing: HeadMixing,
    *,
    implementation: str = "auto",
) -> Float[Array, "batch tokens heads channels"]:
    """Self-attention with a map across heads before and after the softmax.

    `qkv` holds the queries (not yet scaled), keys and values, as one projection produces them.
    Its type, bfloat16 or float32, is that of the matrix operands and of the result.
    """
    return (reference if implementation == "reference" else xla).attend(qkv, mixing)
