"""RegNetY's parameters from timm's tensors."""

import jax
import jax.numpy as jnp
import numpy as np

from cait_jax.model.parameters import Params
from cait_jax.model.regnet import RegNetConfig, RegNetY
from cait_jax.weights.tensors import Tensors, require_exactly

_BATCH_NORM = ("weight", "bias", "running_mean", "running_var")
_BATCH_NORM_EPSILON = 1e-5


def from_timm(config: RegNetConfig, tensors: Tensors, source: str) -> Params:
    """Our layers have timm's names. All but the `fc` ones are followed by a BatchNorm."""
    tensors = {k: v for k, v in tensors.items() if not k.endswith("num_batches_tracked")}
    images = jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.float32)
    layers = jax.eval_shape(RegNetY(config).init, jax.random.key(0), images)["params"]

    expected: dict[str, jax.ShapeDtypeStruct] = {}
    for name, layer in layers.items():
        *window, inputs, outputs = layer["kernel"].shape
        shape = jax.ShapeDtypeStruct((outputs, inputs, *window), jnp.float32)
        if ".fc" in name:
            expected |= {f"{name}.weight": shape, f"{name}.bias": layer["bias"]}
        else:
            expected[f"{name}.conv.weight"] = shape
            expected |= {f"{name}.bn.{part}": layer["bias"] for part in _BATCH_NORM}
    require_exactly(tensors, expected, source)

    params = {}
    for name in layers:
        if ".fc" in name:
            weight, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
            scale = np.ones_like(bias)
        else:
            gain, shift, mean, variance = (tensors[f"{name}.bn.{part}"] for part in _BATCH_NORM)
            weight = tensors[f"{name}.conv.weight"]
            scale = gain / np.sqrt(variance + _BATCH_NORM_EPSILON)
            bias = shift - mean * scale
        params[name] = {"kernel": np.moveaxis(weight, (0, 1), (-1, -2)) * scale, "bias": bias}
    return params
