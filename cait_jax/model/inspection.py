"""Looking inside a network: where its class token attends, and how much each branch adds."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cait_jax.errors import require
from cait_jax.model.blocks import gamma_names
from cait_jax.model.config import ModelConfig
from cait_jax.model.folding import folded_config
from cait_jax.model.network import CaiT
from cait_jax.model.parameters import Params

BRANCHES = ("attention", "mlp")


def class_attention(
    config: ModelConfig, fast_params: Params, images: Float[Array, "batch size size 3"]
) -> Float[Array, "batch layers heads rows columns"]:
    """The class token's weight on each patch, in each block that it passes through."""
    require(
        config.class_token != "average",
        "This model averages its patches: it has no class token whose attention could be shown.",
    )
    network = CaiT(folded_config(config))
    _, sown = network.apply({"params": fast_params}, images, mutable="attention")
    (weights,) = sown["attention"][list(config.stacks)[-1]]["attention"]["weights"]
    weights = weights[..., 0, -config.patches :].swapaxes(0, 1)
    return weights.reshape(*weights.shape[:3], config.grid, config.grid)


def branch_ratios(
    config: ModelConfig, fast_params: Params, images: Float[Array, "batch size size 3"]
) -> Float[Array, "batch blocks 2"]:
    """The norm of each weighted branch over the norm of the stream that it is added to."""
    _, sown = CaiT(folded_config(config)).apply({"params": fast_params}, images, mutable="ratios")
    stacks = [jnp.stack(sown["ratios"][stack]["branch_to_stream"], -1) for stack in config.stacks]
    return jnp.concatenate(stacks).swapaxes(0, 1)


@functools.partial(jax.jit, static_argnums=0)
def gamma_statistics(config: ModelConfig, params: Params) -> dict[str, Float[Array, "blocks 2"]]:
    """Of each branch's γ, over its channels. A branch without one counts as weighted by 1."""
    gammas = jnp.ones((config.total_depth, 2, 1))
    if names := gamma_names(config):
        stacks = [jnp.stack([params[stack][name] for name in names], 1) for stack in config.stacks]
        gammas = jnp.concatenate(stacks).reshape(config.total_depth, 2, -1)
    return {
        "gamma_mean": gammas.mean(-1),
        "gamma_abs_mean": jnp.abs(gammas).mean(-1),
        "gamma_std": gammas.std(-1),
        "gamma_min": gammas.min(-1),
        "gamma_max": gammas.max(-1),
    }
