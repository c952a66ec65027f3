"""The whole network: patches, self-attention, class attention, a linear head."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from cait_jax import ops
from cait_jax.model.blocks import Block, ClassAttentionBlock, SelfAttentionBlock, Tokens
from cait_jax.model.config import ModelConfig
from cait_jax.model.layers import Linear, Norm, PatchEmbedding, normal

HEADS = ("head", "distillation_head")


class Outputs(NamedTuple):
    """There are two readouts with a distillation token, the class token's first; otherwise one."""

    readout_logits: Float[Array, "batch readouts classes"]
    readout_features: Float[Array, "batch readouts width"]
    patches: Float[Array, "batch patches width"]

    @property
    def logits(self) -> Float[Array, "batch classes"]:
        return self.readout_logits.mean(axis=1)


class CaiT(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(
        self,
        images: Float[Array, "batch size size 3"],
        survivors: Bool[Array, "batch depth 2"] | None = None,
    ) -> Outputs:
        """Stochastic depth is on if `survivors` are given, from `ops.draw_survivors`."""
        config = self.config
        drops = {}
        if survivors is not None and config.drop_path:  # One rate for every self-attention block.
            early, late = jnp.split(survivors, [config.stacks["blocks"]], axis=1)
            drops["blocks"] = ops.plan_drops(early, config.drop_path)
            drops["late_blocks"] = ops.plan_drops(late, config.drop_path)

        x = PatchEmbedding(config, name="embedding")(images)
        if config.distillation_token == "early":
            x = self._prepend("distillation_token", x)
        if config.is_vit:
            x = self._prepend_class_token(x)

        x = self._stack(SelfAttentionBlock, "blocks", x, drops.get("blocks"))

        if "late_blocks" in config.stacks:
            x = self._prepend_class_token(x)
            x = self._stack(SelfAttentionBlock, "late_blocks", x, drops.get("late_blocks"))
        elif "class_blocks" in config.stacks:
            x = self._prepend_class_token(x)
        tokens, patches = x[:, : -config.patches], x[:, -config.patches :]

        if "class_blocks" in config.stacks:
            tokens = self._stack(ClassAttentionBlock, "class_blocks", tokens, patches)
        elif config.class_token == "average":
            tokens = jnp.concatenate([patches.mean(axis=1, keepdims=True), tokens], axis=1)

        float32 = jnp.dtype("float32")
        norm = Norm("none" if config.norm == "none" else "layer_norm", float32, name="norm")
        features = norm(tokens)
        logits = [
            Linear(config, config.num_classes, ("head",), float32, name=name)(feature)
            for name, feature in zip(HEADS, jnp.unstack(features, axis=1), strict=False)
        ]
        return Outputs(jnp.stack(logits, axis=1), features, patches)

    @nn.nowrap
    def _stack(self, block: type[Block], name: str, x: Tokens, argument: Any) -> Tokens:
        """Runs like blocks under `scan`, so that compile time does not grow with depth."""
        stack: Any = nn.scan(
            nn.remat(block, prevent_cse=False) if self.config.remat else block,
            variable_axes={"params": 0, "attention": 0, "ratios": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast if block is ClassAttentionBlock else 0,
            length=self.config.stacks[name],
            check_constancy_invariants=False,
        )
        return stack(self.config, name=name)(x, argument)[0]

    @nn.nowrap
    def _prepend_class_token(self, x: Tokens) -> Tokens:
        if self.config.distillation_token == "late":
            x = self._prepend("distillation_token", x)
        return self._prepend("class_token", x)

    @nn.nowrap
    def _prepend(self, name: str, x: Tokens) -> Tokens:
        token = self.param(name, normal, (self.config.width,))
        if self.config.is_vit:  # ViT gives its tokens positions too.
            token += self.param(f"{name}_position", normal, token.shape)
        return jnp.concatenate([jnp.broadcast_to(token, x[:, :1].shape), x], axis=1)
