"""What a network looks like, and the paper's variants."""

from dataclasses import dataclass, field, fields
from math import inf
from typing import Any

import jax.numpy as jnp

from cait_jax.errors import require, require_choice, require_range
from cait_jax.model.residual import SCHEMES, Scheme
from cait_jax.ops.attention import IMPLEMENTATIONS
from cait_jax.ops.precision import PRECISIONS, operand_dtype

MAX_PATCHES = 128 * 128
RUNTIME_SETTINGS = ("precision", "attention", "remat")


@dataclass(frozen=True)
class ModelConfig:
    """CaiT by default; ViT and the paper's ablations by changing a setting or two."""

    depth: int = 24
    width: int = 384
    heads: int = 8
    patch_size: int = 16
    image_size: int = 224
    num_classes: int = 1000
    mlp_ratio: float = 4.0
    drop_path: float = 0.0

    residual: str = "layerscale"
    layerscale_init: float | None = None  # None follows the depth: see `gamma_start`.
    norm: str = "layer_norm"  # "folded": the blocks' norms have no scale or bias of their own.

    talking_heads: bool = True
    class_token: str = "class_attention"
    class_token_layer: int = 0
    class_attention_depth: int = 2
    distillation_token: str = "none"

    # How the function is computed.
    precision: str = "auto"
    attention: str = "auto"
    remat: bool = False

    # Looked up once, so that redefining a scheme in a notebook never meets a stale compile.
    scheme: Scheme = field(init=False, repr=False)

    def __post_init__(self) -> None:
        require_range(
            "model.",
            self,
            depth=(1, 1000),
            width=(1, 16384),
            heads=(1, 256),
            patch_size=(1, 256),
            image_size=(1, 4096),
            num_classes=(1, 1_000_000),
            mlp_ratio=(1, 64),
            drop_path=(0, 0.99),
            layerscale_init=(0, inf),
            class_token_layer=(0, self.depth - 1),
            class_attention_depth=(1, 100),
        )
        require_choice("model.residual", self.residual, SCHEMES)
        object.__setattr__(self, "scheme", SCHEMES[self.residual])
        require_choice("model.norm", self.norm, ("layer_norm", "none", "folded"))
        require_choice(
            "model.class_token", self.class_token, ("class_attention", "insert", "average")
        )
        require_choice("distill.token", self.distillation_token, ("none", "early", "late"))
        require_choice("precision", self.precision, PRECISIONS)
        require_choice("model.attention", self.attention, IMPLEMENTATIONS)
        require(
            self.width % self.heads == 0,
            f"model.width ({self.width}) must be a multiple of model.heads ({self.heads}).",
        )
        require(
            self.image_size % self.patch_size == 0,
            f"model.image_size ({self.image_size}) must be a multiple of model.patch_size "
            f"({self.patch_size}), such as {max(self.grid, 1) * self.patch_size}.",
        )
        require(
            self.patches <= MAX_PATCHES,
            f"An image would have {self.patches:,} patches; the limit is {MAX_PATCHES:,}. "
            "Raise model.patch_size or lower model.image_size.",
        )
        require(
            (self.class_token, self.distillation_token) != ("average", "late"),
            "distill.token=late joins the class token, and model.class_token=average has none. "
            "Use distill.token=early or none.",
        )

    @property
    def gamma_start(self) -> float:
        """γ's first value. LayerScale's is smaller the deeper the network."""
        if self.scheme.start is not None:
            return self.scheme.start
        if self.layerscale_init is not None:
            return self.layerscale_init
        return 0.1 if self.depth <= 18 else 1e-5 if self.depth <= 24 else 1e-6

    def settings(self) -> dict[str, Any]:
        """The arguments that make this config again, with γ's start filled in."""
        given = {f.name: getattr(self, f.name) for f in fields(self) if f.init}
        return given | {"layerscale_init": self.gamma_start}

    def describe_scheme(self) -> str:
        """What the residual scheme comes to here. A user may redefine one and keep its name."""
        scheme = self.scheme
        gains = sorted((role, float(gain)) for role, gain in scheme.gains(self).items())
        return (
            f"γ per {scheme.weight_per} from {self.gamma_start:g}, "
            f"gains [{', '.join(f'{role} {gain:g}' for role, gain in gains)}], "
            f"xavier {scheme.xavier}, scalar biases {scheme.scalar_biases}"
        )

    @property
    def dtype(self) -> jnp.dtype:
        return operand_dtype(self.precision)

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size

    @property
    def patches(self) -> int:
        return self.grid**2

    @property
    def mlp_width(self) -> int:
        return round(self.width * self.mlp_ratio)

    @property
    def stacks(self) -> dict[str, int]:
        """The name and length of each run of like blocks, in order."""
        if self.class_token == "class_attention":
            return {"blocks": self.depth, "class_blocks": self.class_attention_depth}
        if self.class_token == "insert" and self.class_token_layer:
            layer = self.class_token_layer
            return {"blocks": layer, "late_blocks": self.depth - layer}
        return {"blocks": self.depth}

    @property
    def total_depth(self) -> int:
        return sum(self.stacks.values())

    @property
    def is_vit(self) -> bool:
        """Whether the class token is there from the first block on."""
        return self.class_token == "insert" and self.class_token_layer == 0

    def summary(self) -> str:
        residual = self.residual
        if self.scheme.weight_per:
            residual += f" from {self.gamma_start:g}"
        return (
            f"depth {self.depth}, width {self.width}, {self.heads} heads, "
            f"{self.image_size} px in patches of {self.patch_size}, residual {residual}"
        )


def vit(**settings: object) -> ModelConfig:
    """ViT and DeiT: the token joins at once, and there are no talking heads or LayerScale."""
    plain = {"class_token": "insert", "talking_heads": False, "residual": "none"}
    return ModelConfig(**plain | settings)  # type: ignore[arg-type]


VARIANTS = {
    "cait_xxs24": ModelConfig(depth=24, width=192, heads=4, drop_path=0.05),
    "cait_xxs36": ModelConfig(depth=36, width=192, heads=4, drop_path=0.1),
    "cait_xs24": ModelConfig(depth=24, width=288, heads=6, drop_path=0.05),
    "cait_xs36": ModelConfig(depth=36, width=288, heads=6, drop_path=0.1),
    "cait_s12": ModelConfig(depth=12, width=384, heads=8, drop_path=0.05),
    "cait_s24": ModelConfig(depth=24, width=384, heads=8, drop_path=0.1),
    "cait_s36": ModelConfig(depth=36, width=384, heads=8, drop_path=0.2),
    "cait_s48": ModelConfig(depth=48, width=384, heads=8, drop_path=0.3),
    "cait_m24": ModelConfig(depth=24, width=768, heads=16, drop_path=0.2),
    "cait_m36": ModelConfig(depth=36, width=768, heads=16, drop_path=0.3),
    "cait_m48": ModelConfig(depth=48, width=768, heads=16, drop_path=0.4),
    "deit_s": vit(depth=12, width=384, heads=6, drop_path=0.1),
}
