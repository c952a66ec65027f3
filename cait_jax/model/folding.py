"""Exact rewrites of the parameters that leave fewer passes over the activations.

They are differentiable, so training uses them too: the optimizer sees the paper's parameters,
while the blocks run on the folded ones.
"""

import functools
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from cait_jax.model.blocks import gamma_names
from cait_jax.model.config import ModelConfig
from cait_jax.model.network import CaiT, Outputs
from cait_jax.model.parameters import Params, flatten, unflatten

# The layers that read each norm of a block.
_READERS = {
    "norm_1": ("attention/qkv", "attention/query", "attention/key", "attention/value"),
    "norm_2": ("mlp/hidden",),
}


def fold_gammas(config: ModelConfig, params: Params) -> tuple[ModelConfig, Params]:
    """γ ⊙ (xW + b) = x(Wγ) + bγ: an equal model whose branches have no weights."""
    flat = flatten(params)
    for path in [path for path in flat if path.endswith("/input_bias")]:  # Fixup's scalars
        layer = path.removesuffix("/input_bias")
        shift = flat.pop(path)[..., None] * flat[f"{layer}/kernel"].sum(axis=-2)
        flat[f"{layer}/bias"] = flat[f"{layer}/bias"] + shift
    for stack, length in config.stacks.items():
        for name, layer in zip(gamma_names(config), ("attention/out", "mlp/out"), strict=False):
            gamma = params[stack][name].reshape(length, -1)
            flat[f"{stack}/{layer}/kernel"] = flat[f"{stack}/{layer}/kernel"] * gamma[:, None]
            flat[f"{stack}/{layer}/bias"] = flat[f"{stack}/{layer}/bias"] * gamma
            flat.pop(f"{stack}/{name}", None)
    return replace(config, residual="none"), unflatten(flat)


def fold_norms(config: ModelConfig, params: Params) -> tuple[ModelConfig, Params]:
    """(x ⊙ s + t)W + b = x(sW) + (tW + b): an equal model whose block norms have no parameters."""
    if config.norm != "layer_norm":
        return config, params
    flat = flatten(params)
    for stack in config.stacks:
        for norm, readers in _READERS.items():
            scale, shift = flat.pop(f"{stack}/{norm}/scale"), flat.pop(f"{stack}/{norm}/bias")
            for layer in (f"{stack}/{reader}" for reader in readers):
                if (kernel := flat.get(f"{layer}/kernel")) is not None:
                    flat[f"{layer}/kernel"] = scale[..., None] * kernel
                    flat[f"{layer}/bias"] = flat[f"{layer}/bias"] + jnp.einsum(
                        "bi,bio->bo", shift, kernel, precision="highest"
                    )
    return replace(config, norm="folded"), unflatten(flat)


def folded_config(config: ModelConfig) -> ModelConfig:
    """The architecture that `fold` makes parameters for."""
    return replace(config, residual="none", norm="none" if config.norm == "none" else "folded")


def fold(config: ModelConfig, params: Params) -> Params:
    return fold_norms(*fold_gammas(config, params))[1]


def cast_matrices(config: ModelConfig, params: Params) -> Params:
    """Casts the blocks' matrices once, so that no loop does it at each use."""
    flat = flatten(params)
    for path, value in flat.items():
        if path.split("/")[0] in config.stacks and path.endswith("/kernel"):
            flat[path] = value.astype(config.dtype)
    return unflatten(flat)


@functools.partial(jax.jit, static_argnums=0)
def fast_params(config: ModelConfig, params: Params) -> Params:
    """What `fast_forward` runs on."""
    return cast_matrices(config, fold(config, params))


def fast_forward(
    config: ModelConfig,
    params: Params,
    images: Float[Array, "batch size size 3"],
    survivors: Bool[Array, "batch depth 2"] | None = None,
) -> Outputs:
    """The function of `CaiT(config)`, from its `fast_params`."""
    return cast(Outputs, CaiT(folded_config(config)).apply({"params": params}, images, survivors))
