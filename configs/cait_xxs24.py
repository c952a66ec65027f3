"""CaiT-XXS24 on ImageNet, by the paper's recipe."""

from ml_collections import ConfigDict

import cait_jax as cait


def get_config() -> ConfigDict:
    config = cait.imagenet_config("cait_xxs24")
    config.model.depth = 24
    config.model.layerscale_init = None  # Follows the depth: 1e-5 at 24.
    return config
