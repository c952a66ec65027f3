"""CaiT-S24 on ImageNet, with hard distillation from RegNetY-16GF."""

from ml_collections import ConfigDict

import cait_jax as cait


def get_config() -> ConfigDict:
    config = cait.get_config("cait_s24")
    config.distill.teacher = "timm/regnety_160.deit_in1k"
    config.distill.loss = "hard"
    config.distill.token = "none"  # The published models have one token and one head.
    return config
