"""Self-attention among patches, with talking heads, and class attention onto them."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from cait_jax import ops
from cait_jax.model.config import ModelConfig
from cait_jax.model.layers import Linear, normal


class SelfAttention(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"]) -> Float[Array, "batch tokens width"]:
        config, heads = self.config, self.config.heads
        qkv = Linear(config, config.width, ("query", "key", "value"), name="qkv")(x)
        qkv = qkv.reshape(*x.shape[:2], 3, heads, -1)

        mixing = None
        if config.talking_heads:
            mixing = ops.HeadMixing(
                self.param("logits_kernel", normal, (heads, heads)),
                self.param("logits_bias", nn.initializers.zeros, (heads,)),
                self.param("weights_kernel", normal, (heads, heads)),
                self.param("weights_bias", nn.initializers.zeros, (heads,)),
            )
            y = ops.talking_heads_attention(qkv, mixing, implementation=config.attention)
        else:
            y = ops.standard_attention(qkv)

        if self.is_mutable_collection("attention"):  # Fused attention never forms its weights.
            first_token, keys = qkv[:, :1, 0], qkv[:, :, 1]
            self.sow("attention", "weights", ops.attention_weights(first_token, keys, mixing))
        return Linear(config, config.width, ("attention_out",), name="out")(y.reshape(x.shape))


class ClassAttention(nn.Module):
    """The first `queries` tokens attend to all tokens, themselves included."""

    config: ModelConfig
    queries: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch tokens width"]
    ) -> Float[Array, "batch queries width"]:
        config = self.config

        def project(role: str, x: Array) -> Float[Array, "batch tokens heads channels"]:
            y = Linear(config, config.width, (role,), name=role)(x)
            return y.reshape(*x.shape[:2], config.heads, -1)

        q, k, v = project("query", x[:, : self.queries]), project("key", x), project("value", x)
        weights = ops.attention_weights(q, k)
        self.sow("attention", "weights", weights[:, :, :1])
        y = jnp.einsum("bhqk,bkhc->bqhc", weights, v, precision="highest")
        y = y.reshape(*q.shape[:2], config.width)
        return Linear(config, config.width, ("attention_out",), name="out")(y)
