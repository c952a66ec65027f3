"""A tiny CaiT on the bundled sample of Fashion-MNIST, sized for a laptop."""

from ml_collections import ConfigDict

import cait_jax as cait


def get_config() -> ConfigDict:
    config = cait.default_config()
    config.data.source = "sample"

    config.model.depth = 4
    config.model.layerscale_init = None  # Follows the depth: 0.1 at 4.
    config.model.width = 64
    config.model.heads = 4
    config.model.mlp_ratio = 2
    config.model.image_size = 28
    config.model.patch_size = 7
    config.model.drop_path = 0.0

    config.augment.crop_padding = 1
    config.augment.flip = False
    config.augment.label_smoothing = 0.0
    config.augment.randaugment_ops = 0
    config.augment.erase_probability = 0.0
    config.augment.mixup = config.augment.cutmix = 0.0
    config.augment.repeats = 1

    config.train.batch_size = 64
    config.train.epochs = 38
    config.train.learning_rate = 2e-3
    config.train.warmup_epochs = 6
    config.train.clip_norm = 1.0
    config.train.ema_decay = None
    config.train.eval_every = 500
    return config
