"""timm's architecture names and `model_args`, to and from a ModelConfig."""

import math
import re
from dataclasses import replace
from typing import Any

from cait_jax.errors import CaitError, require
from cait_jax.model.config import VARIANTS, ModelConfig, vit
from cait_jax.weights.tensors import Tensors

_CAIT = re.compile(r"(cait_[a-z]+\d+)_(\d+)")
_VIT = re.compile(r"(?:vit|deit)_([a-z]+)(_distilled)?_patch(\d+)_(\d+)")
_VIT_SIZES = {  # width, depth, heads, MLP ratio
    "tiny": (192, 12, 3, 4.0),
    "small": (384, 12, 6, 4.0),
    "base": (768, 12, 12, 4.0),
    "large": (1024, 24, 16, 4.0),
    "huge": (1280, 32, 16, 4.0),
    "giant": (1408, 40, 16, 48 / 11),
    "gigantic": (1664, 48, 16, 64 / 13),
}
_TIMM_NAMES = (
    *("cait_xxs24_224", "cait_xxs24_384", "cait_xxs36_224", "cait_xxs36_384", "cait_xs24_384"),
    *("cait_s24_224", "cait_s24_384", "cait_s36_384", "cait_m36_384", "cait_m48_448"),
    *(
        f"deit_{size}{distilled}_patch16_224"
        for size in ("tiny", "small", "base")
        for distilled in ("", "_distilled")
    ),
)
_ARGUMENTS = {
    "img_size": "image_size",
    "patch_size": "patch_size",
    "embed_dim": "width",
    "depth": "depth",
    "num_heads": "heads",
    "mlp_ratio": "mlp_ratio",
    "depth_token_only": "class_attention_depth",
}
# These change nothing in a trained model's function that its tensors would not show.
_IDLE_ARGUMENTS = ("init_values", "num_classes", "mlp_ratio_token_only", "dynamic_img_size")

_AS_WE_HAVE_IT = (("global_pool", "token"), ("in_chans", 3), ("qkv_bias", True))


def from_name(name: str, model_args: dict[str, Any]) -> ModelConfig:
    if (match := _CAIT.fullmatch(name)) and match[1] in VARIANTS:
        config = replace(VARIANTS[match[1]], image_size=int(match[2]))
    elif (match := _VIT.fullmatch(name)) and match[1] in _VIT_SIZES:
        config = vit(
            **dict(
                zip(("width", "depth", "heads", "mlp_ratio"), _VIT_SIZES[match[1]], strict=True)
            ),
            distillation_token="early" if match[2] else "none",
            patch_size=int(match[3]),
            image_size=int(match[4]),
        )
    else:
        raise CaitError(
            f"The architecture {name!r} is not supported. Use a CaiT, a plain ViT or a DeiT, "
            "such as timm/cait_s24_224.fb_dist_in1k or timm/deit_tiny_patch16_224.fb_in1k."
        )
    changes = {}
    for key, value in model_args.items():
        if key in _IDLE_ARGUMENTS or "drop" in key or (key, value) in _AS_WE_HAVE_IT:
            continue
        values = set(value) if isinstance(value, list) else {value}  # Sizes may come as pairs.
        require(
            key in _ARGUMENTS and len(values) == 1,
            f"{name} was saved with {key}={value!r}, which is not supported. "
            f"Only square images and these settings are: {', '.join(_ARGUMENTS)}.",
        )
        changes[_ARGUMENTS[key]] = values.pop()
    return replace(config, **changes)


def to_name(config: ModelConfig) -> tuple[str, dict[str, Any]]:
    """The nearest of timm's architectures, and the arguments that make up the difference."""

    def family(config: ModelConfig) -> tuple[Any, ...]:
        tokens = config.class_token, config.is_vit, config.distillation_token
        return *tokens, config.talking_heads, config.residual, config.norm

    def differences(name: str) -> dict[str, Any]:
        base = from_name(name, {})
        settings = {key: getattr(config, ours) for key, ours in _ARGUMENTS.items()}
        if config.is_vit:
            del settings["depth_token_only"]
        return {k: v for k, v in settings.items() if v != getattr(base, _ARGUMENTS[k])}

    names = [name for name in _TIMM_NAMES if family(from_name(name, {})) == family(config)]
    require(
        names,
        f"timm has no architecture with class_token={config.class_token}, "
        f"talking_heads={config.talking_heads}, residual={config.residual}, norm={config.norm} "
        f"and distillation token {config.distillation_token}; it has plain CaiT, ViT and DeiT. "
        "Export with --format=stablehlo instead.",
    )
    name = min(names, key=lambda name: len(differences(name)))
    model_args = differences(name)
    if "mlp_ratio" in model_args and not config.is_vit:
        model_args["mlp_ratio_token_only"] = config.mlp_ratio
    return name, model_args


def from_tensors(tensors: Tensors, source: str) -> ModelConfig:
    """Reads a CaiT's architecture off its tensors, for a file with no `config.json`."""

    def shape(name: str, rank: int) -> tuple[int, ...]:
        require(
            name in tensors and tensors[name].ndim == rank,
            f"{source} has no CaiT tensor {name}, so its architecture is unknown. "
            "Put timm's config.json for the model in the same folder.",
        )
        return tensors[name].shape

    def count(stack: str) -> int:
        return len({name.split(".")[1] for name in tensors if name.startswith(f"{stack}.")})

    heads = shape("blocks.0.attn.proj_l.bias", 1)[0]
    width, _, patch_size, _ = shape("patch_embed.proj.weight", 4)
    return ModelConfig(
        depth=count("blocks"),
        width=width,
        heads=heads,
        patch_size=patch_size,
        image_size=patch_size * math.isqrt(shape("pos_embed", 3)[1]),
        num_classes=shape("head.weight", 2)[0],
        mlp_ratio=shape("blocks.0.mlp.fc1.weight", 2)[0] / width,
        class_attention_depth=count("blocks_token_only"),
    )
