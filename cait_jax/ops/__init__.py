"""The arithmetic under the model, where the speed tricks live."""

from cait_jax.ops.attention import talking_heads_attention
from cait_jax.ops.dense import gelu, linear, per_channel, standardize
from cait_jax.ops.mixing import HeadMixing
from cait_jax.ops.standard import attention_weights, standard_attention
from cait_jax.ops.stochastic_depth import Drop, draw_survivors, plan_drops, select, spread

__all__ = [
    "Drop",
    "HeadMixing",
    "attention_weights",
    "draw_survivors",
    "gelu",
    "linear",
    "per_channel",
    "plan_drops",
    "select",
    "spread",
    "standard_attention",
    "standardize",
    "talking_heads_attention",
]
