"""A small CaiT on CIFAR-10 from scratch, sized for one GPU."""

from ml_collections import ConfigDict

import cait_jax as cait


def get_config() -> ConfigDict:
    config = cait.default_config("cait_xxs24")
    config.data.source = "tfds:cifar10"  # Or a folder with train/ and test/.

    config.model.depth = 12
    config.model.layerscale_init = None  # Follows the depth: 0.1 at 12.
    config.model.mlp_ratio = 2
    config.model.image_size = 32
    config.model.patch_size = 4

    config.augment.repeats = 1

    config.train.batch_size = 512
    config.train.epochs = 300
    config.train.learning_rate = 1.5e-3
    config.train.clip_norm = 1.0
    config.train.ema_decay = None
    config.train.eval_every = 1000
    return config
