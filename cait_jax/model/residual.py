"""The ways to weight a residual branch, each with its initialisation. Add yours to SCHEMES."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from cait_jax.model.config import ModelConfig

# A gain names one of these matrices, or "embedding" or "head".
EARLIER_LAYERS = ("query", "key", "value", "mlp_in")
LAST_LAYERS = ("attention_out", "mlp_out")


@dataclass(frozen=True)
class Scheme:
    """How each branch is weighted, and how the matrices start.

    Attributes:
        weight_per: What gets a learned weight γ of its own: each "channel" of a branch, each
            "branch", or each "block". With None, branches are added as they are.
        start: The first value of γ. None takes `model.layerscale_init`.
        gains: Gives the factors on the starting values of the matrices it names.
        xavier: Whether block matrices are drawn by Xavier's rule and not with std 0.02.
        scalar_biases: Whether, without normalisation, each linear layer shifts its input.
    """

    weight_per: Literal["channel", "branch", "block"] | None = None
    start: float | None = None
    gains: Callable[["ModelConfig"], Mapping[str, float]] = lambda config: {}
    xavier: bool = False
    scalar_biases: bool = False


def _fixup_gains(config: "ModelConfig") -> dict[str, float]:
    branches = 2 * config.total_depth
    return dict.fromkeys(EARLIER_LAYERS, branches**-0.5) | dict.fromkeys((*LAST_LAYERS, "head"), 0)


def _t_fixup_gains(config: "ModelConfig") -> dict[str, float]:
    gains = dict.fromkeys(("value", "mlp_in", *LAST_LAYERS), 0.67 * config.depth**-0.25)
    return gains | ({"embedding": (9 * config.depth) ** -0.25} if config.norm == "none" else {})


SCHEMES = {
    "layerscale": Scheme("channel"),
    "none": Scheme(),
    "scalar": Scheme("branch"),
    "rezero": Scheme("block", start=0.0),
    "skipinit": Scheme("branch", start=0.0),
    "fixup": Scheme("branch", start=1.0, gains=_fixup_gains, scalar_biases=True),
    "t_fixup": Scheme(gains=_t_fixup_gains, xavier=True),
    # LayerScale's starting function without its γ. Pair it with `train.last_layer_rate`.
    "small_init": Scheme(gains=lambda config: dict.fromkeys(LAST_LAYERS, config.gamma_start)),
}
