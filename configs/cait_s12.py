"""CaiT-S12 on ImageNet, by the paper's recipe."""

from ml_collections import ConfigDict

import cait_jax as cait


def get_config() -> ConfigDict:
    config = cait.imagenet_config("cait_s12")
    config.model.depth = 12
    config.model.layerscale_init = None  # Follows the depth: 0.1 at 12.
    return config
