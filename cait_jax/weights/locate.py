"""From any way of naming a model to its weights."""

import logging
import os
import re

from etils import epath

from cait_jax import storage
from cait_jax.errors import CaitError
from cait_jax.model.regnet import RegNetConfig
from cait_jax.weights import checkpoint, native, timm_folder

_log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
_KINDS = (
    "A model is a workdir, a saved model, a timm folder, a .safetensors or .pth file, "
    "or a Hub name such as timm/cait_s24_224.fb_dist_in1k."
)


def read_weights(model: storage.PathLike) -> native.Weights:
    weights = read_teacher(model)
    if isinstance(weights.config, RegNetConfig):
        raise CaitError(f"{model} is a RegNet, which serves only as distill.teacher.")
    return weights


def read_teacher(model: storage.PathLike) -> native.Weights:
    """Any model, or RegNetY-16GF."""
    name, path = os.fspath(model), storage.absolute(model)
    if not path.exists():
        # A mistyped path such as runs/frist is not sent to the Hub.
        might_be_path = name.startswith("runs/") or path.suffix in _FILE_SUFFIXES
        might_be_path |= path.parent.exists() and not name.startswith("timm/")
        if might_be_path or not _HUB_NAME.fullmatch(name):
            raise CaitError(f"There is no model at {name}. {_KINDS}")
        path = _download(name)
    if not path.is_dir():
        if path.suffix not in _FILE_SUFFIXES:
            raise CaitError(f"{name} is not a weights file. {_KINDS}")
        is_ours = path.name == "model.safetensors" and _is_ours(path.parent)
        return native.load(path.parent) if is_ours else timm_folder.load(path)

    for folder in (path, path / "model"):
        if _is_ours(folder):
            return native.load(folder)
    for file in (path / "model.safetensors", path / "pytorch_model.bin"):
        if file.exists():
            return timm_folder.load(file)
    if (path / "_CHECKPOINT_METADATA").exists():
        return checkpoint.load(path)
    if saved := checkpoint.finished_checkpoints(path / "checkpoints"):
        _log.warning("%s has not finished; using its checkpoint of step %s.", name, saved[0].name)
        return checkpoint.load(saved[0])
    raise CaitError(f"The folder {name} holds no model or checkpoint. {_KINDS}")


def _is_ours(folder: epath.Path) -> bool:
    description = folder / "config.json"
    return description.exists() and storage.read_json(description).get("format") == native.FORMAT


def _download(name: str) -> epath.Path:
    """Uses the Hub's cache without asking the network, once both files are in it."""
    import huggingface_hub

    def fetch(filename: str) -> epath.Path:
        cached = huggingface_hub.try_to_load_from_cache(name, filename)
        if isinstance(cached, str):
            return epath.Path(cached)
        try:
            return epath.Path(huggingface_hub.hf_hub_download(name, filename))
        except (OSError, ValueError) as error:
            raise CaitError(
                f"{name} is not a path here, and its {filename} could not be downloaded from the "
                f"Hugging Face Hub ({type(error).__name__}). Check the name and the connection, "
                "or download the model by other means and name its folder."
            ) from error

    if not {"architecture", "format"} & storage.read_json(fetch("config.json")).keys():
        raise CaitError(f"{name} is not in timm's layout. {_KINDS}")
    return fetch("model.safetensors").parent
