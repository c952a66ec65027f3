"""The paper's two kinds of block."""

from operator import itemgetter

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cait_jax import ops
from cait_jax.model.attention import ClassAttention, SelfAttention
from cait_jax.model.config import ModelConfig
from cait_jax.model.layers import Mlp, Norm

Tokens = Float[Array, "batch tokens width"]


class Block(nn.Module):
    """What both kinds share: two norms, an MLP, and a weight γ on each residual branch."""

    config: ModelConfig

    def setup(self) -> None:
        config = self.config
        self.norm_1 = Norm(config.norm, config.dtype)
        self.norm_2 = Norm(config.norm, config.dtype)
        self.mlp = Mlp(config)

        start = nn.initializers.constant(config.gamma_start)
        shape = (config.width,) if config.scheme.weight_per == "channel" else ()
        names = gamma_names(config)
        gammas = {name: self.param(name, start, shape) for name in dict.fromkeys(names)}
        self.gamma_1: Array | None = gammas[names[0]] if names else None
        self.gamma_2: Array | None = gammas[names[1]] if names else None

    def add(self, x: Tokens, gamma: Array | None, branch: Tokens, drop: ops.Drop | None) -> Tokens:
        """x + drop(γ ⊙ branch), in float32: in bfloat16 a branch scaled by 1e-5 would vanish."""
        branch = ops.spread(branch, drop)
        if gamma is not None:
            branch = ops.per_channel(gamma, branch) * branch
        if self.is_mutable_collection("ratios"):
            ratio = jnp.linalg.norm(branch, axis=(1, 2)) / jnp.linalg.norm(x, axis=(1, 2))
            self.sow("ratios", "branch_to_stream", ratio)
        return x + branch


class SelfAttentionBlock(Block):
    """`drops` is stochastic depth: a branch is computed only for the images it `select`s."""

    @nn.compact
    def __call__(self, x: Tokens, drops: ops.Drop | None) -> tuple[Tokens, None]:
        attention = SelfAttention(self.config, name="attention")
        drop_1, drop_2 = (jax.tree.map(itemgetter(branch), drops) for branch in (0, 1))
        x = self.add(x, self.gamma_1, attention(self.norm_1(ops.select(x, drop_1))), drop_1)
        x = self.add(x, self.gamma_2, self.mlp(self.norm_2(ops.select(x, drop_2))), drop_2)
        return x, None


class ClassAttentionBlock(Block):
    """Updates the class token, and a distillation token if there is one, from frozen patches."""

    @nn.compact
    def __call__(self, x: Tokens, patches: Tokens) -> tuple[Tokens, None]:
        attention = ClassAttention(self.config, queries=x.shape[1], name="attention")
        everything = jnp.concatenate([x, patches], axis=1)
        x = self.add(x, self.gamma_1, attention(self.norm_1(everything)), None)
        x = self.add(x, self.gamma_2, self.mlp(self.norm_2(x)), None)
        return x, None


def gamma_names(config: ModelConfig) -> tuple[str, ...]:
    """The parameters that weight a block's attention and its MLP; empty if there are none."""
    if config.scheme.weight_per is None:
        return ()
    return ("gamma", "gamma") if config.scheme.weight_per == "block" else ("gamma_1", "gamma_2")
