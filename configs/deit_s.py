"""DeiT-S, the paper's baseline: no LayerScale, talking heads or class attention."""

from ml_collections import ConfigDict

import cait_jax as cait


def get_config() -> ConfigDict:
    config = cait.imagenet_config("deit_s")
    config.model.depth = 12
    config.train.epochs = 300
    return config
