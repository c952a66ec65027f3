"""Models as timm and the Hub lay them out: a weights file beside a `config.json`."""

import re
from dataclasses import replace
from typing import Any

from etils import epath

from cait_jax import storage
from cait_jax.data import Preprocessing, imagenet_class_names
from cait_jax.errors import require
from cait_jax.model.regnet import RegNetConfig
from cait_jax.weights import timm_architectures, timm_names, timm_regnet
from cait_jax.weights.native import Weights, numbered_classes, require_replaceable
from cait_jax.weights.tensors import read_tensors, write_tensors

_DEIT_FILE = re.compile(r"deit_[a-z]+(_distilled)?_patch16_(224|384)")


def load(file: epath.Path) -> Weights:
    tensors, source = read_tensors(file), str(file)
    description = _description(file)
    # Older files have the preprocessing at the top level.
    settings = description.get("pretrained_cfg", description)
    name = description.get("architecture")
    classes = description.get("num_classes", settings.get("num_classes", 1000))
    require(classes, f"{source} has no classifier head. Choose weights that have one.")

    config: Any
    if name == "regnety_160" or (name is None and "stem.conv.weight" in tensors):
        config = RegNetConfig(classes, settings.get("input_size", [224])[-1])
        params = timm_regnet.from_timm(config, tensors, source)
    else:
        if name is None:
            config = timm_architectures.from_tensors(tensors, source)
        else:
            pooling = {"global_pool": description.get("global_pool", "token")}
            config = timm_architectures.from_name(name, pooling | description.get("model_args", {}))
            config = replace(config, num_classes=classes)
        params = timm_names.from_timm(config, tensors, source)

    require(
        settings.get("crop_mode", "center") == "center",
        f"{source} asks for crop_mode={settings.get('crop_mode')}; only center is supported.",
    )
    preprocessing = Preprocessing(
        image_size=config.image_size,
        crop_ratio=settings.get("crop_pct", 1.0),
        interpolation=settings.get("interpolation", "bicubic"),
        **{key: settings[key] for key in ("mean", "std") if key in settings},
    )
    return Weights(config, params, _class_names(description, config.num_classes), preprocessing)


def save(weights: Weights, folder: epath.Path) -> None:
    config, preprocessing = weights.config, weights.preprocessing
    name, model_args = timm_architectures.to_name(config)
    require_replaceable(folder, marker="pretrained_cfg")
    write_tensors(folder / "model.safetensors", timm_names.to_timm(config, weights.params))
    two_heads = config.distillation_token != "none"
    description = {
        "architecture": name,
        "num_classes": config.num_classes,
        "num_features": config.width,
        "global_pool": "token",
        "model_args": model_args,
        "label_names": list(weights.class_names),
        "pretrained_cfg": {
            "input_size": [3, config.image_size, config.image_size],
            "fixed_input_size": True,
            "interpolation": preprocessing.interpolation,
            "crop_pct": preprocessing.crop_ratio,
            "crop_mode": "center",
            "mean": list(preprocessing.mean),
            "std": list(preprocessing.std),
            "num_classes": config.num_classes,
            "first_conv": "patch_embed.proj",
            "classifier": ["head", "head_dist"] if two_heads else "head",
        },
    }
    storage.write_json(folder / "config.json", description)


def _description(file: epath.Path) -> dict[str, Any]:
    beside = file.parent / "config.json"
    if beside.exists() and "architecture" in (description := storage.read_json(beside)):
        return description
    if match := _DEIT_FILE.match(file.name):  # As DeiT's authors name their files.
        return {"architecture": match[0], "crop_pct": 0.9 if match[2] == "224" else 1.0}
    return {}


def _class_names(description: dict[str, Any], count: int) -> tuple[str, ...]:
    if names := description.get("label_names"):
        if isinstance(names, dict):
            names = [names.get(str(index), index) for index in range(count)]
        require(
            len(names) == count,
            f"config.json has {len(names)} label_names for {count} classes. Correct them.",
        )
        return tuple(map(str, names))
    return imagenet_class_names() if count == 1000 else numbered_classes(count)
