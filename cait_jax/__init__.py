"""CaiT in JAX: create, load, train, evaluate and look inside."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cait_jax.classifier import Classifier, Prediction, create, fold_layerscale, load
    from cait_jax.errors import CaitError
    from cait_jax.evaluation import evaluate
    from cait_jax.model.residual import SCHEMES, Scheme
    from cait_jax.plotting import (
        plot_attention,
        plot_branch_ratios,
        plot_history,
        plot_layerscale,
        plot_sweep,
    )
    from cait_jax.sweeps import sweep
    from cait_jax.training.config_files import default_config, get_config, imagenet_config
    from cait_jax.training.run import Run, train

# Each name is imported when first used: `predict` and the input workers never load the trainer.
_HOMES = {
    "classifier": ("Classifier", "Prediction", "create", "fold_layerscale", "load"),
    "errors": ("CaitError",),
    "evaluation": ("evaluate",),
    "model.residual": ("SCHEMES", "Scheme"),
    "plotting": (
        "plot_attention",
        "plot_branch_ratios",
        "plot_history",
        "plot_layerscale",
        "plot_sweep",
    ),
    "sweeps": ("sweep",),
    "training.config_files": ("default_config", "get_config", "imagenet_config"),
    "training.run": ("Run", "train"),
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"cait_jax.{module}"), name)
    raise AttributeError(f"module 'cait_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
