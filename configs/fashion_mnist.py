"""A small CaiT on all of Fashion-MNIST from scratch, sized for 20 minutes on two cores."""

from ml_collections import ConfigDict

import cait_jax as cait


def get_config() -> ConfigDict:
    config = cait.get_config("quickstart")
    config.data.source = "tfds:fashion_mnist"

    config.model.patch_size = 4
    config.model.heads = 2
    config.model.talking_heads = False  # In short runs they only cost: see docs/studies.md.

    config.augment.flip = True
    config.augment.erase_probability = 0.15
    config.augment.label_smoothing = 0.1

    config.train.optimizer = "muon"
    config.train.batch_size = 256
    config.train.microbatch_size = 32  # Stays in a CPU's cache. On a GPU, set it to None.
    config.train.epochs = 48
    config.train.learning_rate = 6e-3
    config.train.warmup_epochs = 1
    config.train.eval_every = 2000
    return config
