"""CaiT-S36 on ImageNet, by the paper's recipe."""

from ml_collections import ConfigDict

import cait_jax as cait


def get_config() -> ConfigDict:
    config = cait.imagenet_config("cait_s36")
    config.model.depth = 36
    config.model.layerscale_init = None  # Follows the depth: 1e-6 at 36.
    return config
