"""Fine-tuning on your own images. Set `init_from` and `data.source`; the rest has defaults."""

from ml_collections import ConfigDict

import cait_jax as cait


def get_config() -> ConfigDict:
    config = cait.default_config(None)  # The architecture comes with the weights.
    config.model.drop_path = 0.0

    config.augment.min_crop_area = 0.8
    config.augment.randaugment_ops = 0
    config.augment.erase_probability = 0.0
    config.augment.mixup = config.augment.cutmix = 0.0
    config.augment.repeats = 1

    config.train.batch_size = 32
    config.train.epochs = 5
    config.train.min_steps = 60
    config.train.learning_rate = 1.5e-3
    config.train.final_learning_rate = 1e-6
    config.train.warmup_epochs = 0.5
    config.train.layer_decay = 0.75
    config.train.clip_norm = 1.0
    config.train.ema_decay = None
    config.train.log_every = 10
    return config
