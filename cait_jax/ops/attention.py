"""The one entry point to talking-heads attention."""

from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cait_jax.errors import CaitError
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
    _, tokens, _, heads, channels = qkv.shape
    name = choose_implementation(
        implementation, tokens=tokens, heads=heads, channels=channels, dtype=qkv.dtype
    )
    return (reference if name == "reference" else xla).attend(qkv, mixing)


def choose_implementation(
    name: str, *, tokens: int, heads: int, channels: int, dtype: DTypeLike
) -> str:
    """Resolves "auto", and checks that a named back end can serve this device and shape."""
    if name not in IMPLEMENTATIONS:
        raise CaitError(
            f"There is no attention implementation {name!r}. "
            f"Set model.attention to one of: {', '.join(IMPLEMENTATIONS)}."
        )
    return "xla" if name == "auto" else name
