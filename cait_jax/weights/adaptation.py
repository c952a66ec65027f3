"""Trained weights for a new resolution, new classes or an added distillation token."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from cait_jax.errors import require
from cait_jax.model.network import HEADS
from cait_jax.weights.native import Weights


def with_image_size(weights: Weights, image_size: int) -> Weights:
    old, new = weights.config, replace(weights.config, image_size=image_size)
    if new == old:
        return weights
    embedding = weights.params["embedding"]
    grid = np.asarray(embedding["positions"]).reshape(old.grid, old.grid, -1)
    resize = bicubic_matrix(old.grid, new.grid)
    grid = np.einsum("ry,cx,yxw->rcw", resize, resize, grid, optimize=True)
    positions = grid.reshape(new.patches, -1).astype(np.float32)
    return weights._replace(
        config=new,
        params=weights.params | {"embedding": embedding | {"positions": positions}},
        preprocessing=replace(weights.preprocessing, image_size=image_size),
    )


def bicubic_matrix(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """PyTorch's bicubic: Keys' kernel at -0.75, edges repeated, no antialiasing.

    `jax.image.resize` takes -0.5 and renormalises at the edges, so it gives other positions.
    """
    a = -0.75
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    t = np.abs(centres[:, None] - taps)
    kernel = np.where(t <= 1, ((a + 2) * t - (a + 3)) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), kernel)
    return matrix


def with_classes(weights: Weights, class_names: tuple[str, ...], seed: int = 0) -> Weights:
    """A fresh head, unless these are the classes that the weights already have."""
    if class_names == weights.class_names:
        return weights
    config = replace(weights.config, num_classes=len(class_names))
    random = np.random.default_rng(seed)
    heads = {
        name: weights.params[name]
        | {
            "kernel": 0.02 * random.standard_normal((config.width, len(class_names)), np.float32),
            "bias": np.zeros(len(class_names), np.float32),
        }
        for name in HEADS
        if name in weights.params
    }
    return weights._replace(config=config, params=weights.params | heads, class_names=class_names)


def with_distillation_token(weights: Weights, token: str) -> Weights:
    """The new token and its head start as copies of the class token and its head."""
    config, params = weights.config, weights.params
    require(
        config.distillation_token == "none",
        f"distill.token is {token}, but these weights were trained with "
        f"{config.distillation_token}. Leave distill.token unset.",
    )
    added = {
        "distillation_token": params.get("class_token", np.zeros(config.width, np.float32)),
        "distillation_head": params["head"],
    }
    if config.is_vit:
        added["distillation_token_position"] = params["class_token_position"]
    return weights._replace(config=replace(config, distillation_token=token), params=params | added)
