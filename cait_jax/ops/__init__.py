"""The arithmetic under the model, where the speed tricks live."""

from cait_jax.ops.attention import talking_heads_attention
from cait_jax.ops.dense import gelu, linear, per_channel, standardize
from cait_jax.ops.mixing import HeadMixing
from cait_jax.ops.standard import attention_weights, standard_attention

__all__ = [
    "HeadMixing",
    "attention_weights",
    "gelu",
    "linear",
    "per_channel",
    "standard_attention",
    "standardize",
    "talking_heads_attention",
]
