"""The paper's second stage: ImageNet again at 384 px, from a model trained at 224 px.

These are DeiT's settings for the stage. To keep a teacher, set `distill.teacher` too.
"""

from ml_collections import ConfigDict

import cait_jax as cait


def get_config() -> ConfigDict:
    config = cait.imagenet_config(None)
    config.init_from = "timm/cait_s24_224.fb_dist_in1k"
    config.model.image_size = 384
    config.train.batch_size = 512
    config.train.epochs = 30
    config.train.learning_rate = 5e-6
    config.train.weight_decay = 1e-8
    return config
