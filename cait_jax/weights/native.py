"""Our own format: a folder with `model.safetensors` and `config.json`."""

import dataclasses
from typing import Any, NamedTuple

from etils import epath

from cait_jax import storage
from cait_jax.data import Preprocessing
from cait_jax.errors import CaitError, require
from cait_jax.model.config import ModelConfig
from cait_jax.model.parameters import Params, flatten, param_shapes, unflatten
from cait_jax.weights.tensors import read_tensors, require_exactly, write_tensors

FORMAT = "cait-jax model"
FORMAT_VERSION = 1


class Provenance(NamedTuple):
    """How a run split its data, and the fingerprint of the part that it trained on."""

    train_split: str | None
    eval_split: str | None
    holdout: float
    fingerprint: str


class Weights(NamedTuple):
    """Parameters, with all that is needed to use them rightly."""

    config: Any  # A ModelConfig; or, for a teacher, a RegNetConfig.
    params: Params
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    provenance: Provenance | None = None


def match_by_position(known: tuple[str, ...], names: tuple[str, ...]) -> bool:
    """A model whose classes have only numbers takes as many named ones in the data's order."""
    return known == numbered_classes(len(names)) and set(known) != set(names)


def numbered_classes(count: int) -> tuple[str, ...]:
    """What stands for the names of classes that have none."""
    return tuple(map(str, range(count)))


def describe(weights: Weights) -> dict[str, Any]:
    """The content of `config.json`."""
    model = weights.config.settings()
    del model["attention"], model["remat"]  # They suit a machine, not a model.
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model": model,
        "preprocessing": dataclasses.asdict(weights.preprocessing),
        "provenance": weights.provenance and weights.provenance._asdict(),
        "class_names": list(weights.class_names),
    }


def from_description(description: dict[str, Any], source: epath.Path) -> Weights:
    """The reverse of `describe`, with shapes in place of the parameters."""
    storage.require_version(description, FORMAT_VERSION, source)
    try:
        config = ModelConfig(**description["model"])
        preprocessing = Preprocessing(**description["preprocessing"])
        class_names = tuple(description["class_names"])
        provenance = description["provenance"] and Provenance(**description["provenance"])
    except (KeyError, TypeError) as error:
        raise CaitError(f"{source} is not as it was saved ({error}). Restore it.") from error
    return Weights(config, param_shapes(config), class_names, preprocessing, provenance)


def save(weights: Weights, folder: epath.Path, **notes: Any) -> None:
    require_replaceable(folder, marker="class_names")
    write_tensors(folder / "model.safetensors", flatten(weights.params))
    storage.write_json(folder / "config.json", notes | describe(weights))


def load(folder: epath.Path) -> Weights:
    expected = from_description(storage.read_json(folder / "config.json"), folder / "config.json")
    tensors = read_tensors(folder / "model.safetensors")
    require_exactly(tensors, flatten(expected.params), str(folder))
    return expected._replace(params=unflatten(tensors))


def require_replaceable(folder: epath.Path, marker: str) -> None:
    """A model may replace one of its own format, known by a key of its `config.json`; no more."""
    existing = folder / "config.json"
    require(
        not existing.exists() or marker in storage.read_json(existing),
        f"{folder} already holds a config.json of another kind. Choose another folder.",
    )
