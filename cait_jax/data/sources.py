"""From a config to its training and evaluation splits."""

import logging
from collections.abc import Sequence

from cait_jax.data.config import DataConfig
from cait_jax.data.folders import FolderSource
from cait_jax.data.sample import SampleSource
from cait_jax.data.split import EVAL_NAMES, HOLDOUT, TRAIN_NAMES, WHOLE, Relabelled, Source, Split
from cait_jax.errors import CaitError

logger = logging.getLogger(__name__)


def open_splits(config: DataConfig) -> tuple[Split, Split]:
    """The training and evaluation splits. They share their classes and none of their images."""
    source = _open_source(config)
    train_name = _train_name(source, config)
    eval_name = config.eval_split or _natural_eval_name(source, config)
    if eval_name == HOLDOUT:
        train, evaluation = _hold_out(source, config)
        logger.info("Holding out %d images of %s for evaluation.", len(evaluation), source.name)
    elif source.overlap(train_name, eval_name):
        raise CaitError(
            f"The splits {train_name!r} and {eval_name!r} of {source.name} have images in common. "
            f"Choose another data.eval_split, or {HOLDOUT!r} to set a share aside."
        )
    else:
        train, evaluation = source.open(train_name), source.open(eval_name)
        problem = f"The split {eval_name!r} of {source.name} has classes that {train_name!r} lacks"
        evaluation = Relabelled(evaluation, train.class_names, problem=problem)
    if len(train.class_names) < 2:
        raise CaitError(
            f"{source.name} has only the class {train.class_names[0]!r}, and training needs two. "
            "Give the folder that holds one subfolder for each class."
        )
    return train, evaluation


def open_split(config: DataConfig, class_names: Sequence[str] | None = None) -> Split:
    """The split to evaluate a model on, with labels that index the model's `class_names`."""
    source = _open_source(config)
    name = config.eval_split
    if name is None:
        name = WHOLE if WHOLE in source.split_names else _natural_eval_name(source, config)
    split = _hold_out(source, config)[1] if name == HOLDOUT else source.open(name)
    owner = "the model"
    if class_names is None:
        train_name = config.train_split or _first(source.split_names, TRAIN_NAMES)
        if train_name is None or name in (HOLDOUT, train_name):
            return split
        owner, class_names = repr(train_name), source.open(train_name).class_names
    return Relabelled(split, class_names, problem=f"{source.name} has classes that {owner} lacks")


def _open_source(config: DataConfig) -> Source:
    if config.source == "sample":
        return SampleSource()
    if config.source.startswith("tfds:"):
        from cait_jax.data.tfds import TfdsSource  # importing TFDS takes a second

        return TfdsSource(config.source.removeprefix("tfds:"), config.data_dir)
    named = config.train_split is not None or config.eval_split not in (None, HOLDOUT)
    return FolderSource(config.source, splits_named=named)


def _train_name(source: Source, config: DataConfig) -> str:
    name = config.train_split or _first(source.split_names, (*TRAIN_NAMES, WHOLE))
    if name is None:
        raise CaitError(
            f"{source.name} has no split called 'train'. "
            f"Set data.train_split to one of {', '.join(source.split_names)}."
        )
    return name


def _natural_eval_name(source: Source, config: DataConfig) -> str:
    train = config.train_split
    unused = [name for name in source.split_names if not (train and source.overlap(train, name))]
    return _first(unused, EVAL_NAMES) or HOLDOUT


def _hold_out(source: Source, config: DataConfig) -> tuple[Split, Split]:
    rest, held = source.hold_out(_train_name(source, config), config.holdout)
    if not len(rest) or not len(held):
        raise CaitError(
            f"{source.name} has too few images to hold some out for evaluation. "
            "Add images (a class needs two) or an evaluation split."
        )
    return rest, held


def _first(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    return next((name for want in wanted for name in names if name.lower() == want), None)
