"""Which images a model is to be scored on."""

import contextlib
import os
from dataclasses import replace

from cait_jax import data, storage
from cait_jax.classifier import Classifier
from cait_jax.errors import CaitError
from cait_jax.weights.native import match_by_position, numbered_classes


def data_config(
    model: Classifier | storage.PathLike,
    source: storage.PathLike | None,
    split: str | None,
    data_dir: str | None,
) -> data.DataConfig:
    """With no `source`, the data of the run whose workdir `model` is."""
    if source is not None:
        return data.DataConfig(os.fspath(source), data_dir, eval_split=split)
    record = None if isinstance(model, Classifier) else storage.absolute(model) / "config.json"
    settings = storage.read_json(record).get("data") if record and record.exists() else None
    if settings is None:
        raise CaitError("Only a workdir knows its own data. Give sample, tfds:<name> or a folder.")
    own = data.DataConfig(**settings)
    return replace(own, data_dir=data_dir or own.data_dir, eval_split=split or own.eval_split)


def open_for(model: Classifier, config: data.DataConfig) -> data.Split:
    """The split, with labels that index the model's classes."""
    if own := _runs_own_split(model, config):
        return own
    if model.class_names == numbered_classes(model.config.num_classes):
        split = data.open_split(config)
        if match_by_position(model.class_names, split.class_names):
            return split
    return data.open_split(config, model.class_names)


def _runs_own_split(model: Classifier, config: data.DataConfig) -> data.Split | None:
    """On the folder that a model was trained on, only what its run evaluated on may count."""
    origin = model.provenance
    if origin is None or config.eval_split or not os.path.isdir(config.source):
        return None
    as_trained = replace(
        config, train_split=origin.train_split, eval_split=origin.eval_split, holdout=origin.holdout
    )
    with contextlib.suppress(CaitError):  # Then it is some other folder.
        train, evaluation = data.open_splits(as_trained)
        if train.fingerprint == origin.fingerprint and train.class_names == model.class_names:
            return evaluation
    return None
