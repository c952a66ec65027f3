"""A self-contained StableHLO program that needs only JAX to run."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from etils import epath

from cait_jax import storage
from cait_jax.model.folding import fast_forward, fast_params
from cait_jax.weights.native import Weights, describe


def save(weights: Weights, path: epath.Path) -> None:
    """Writes the program, for any batch size, and its classes and preprocessing beside it."""
    config = replace(weights.config, attention="xla")  # A fused kernel would tie it to one device.
    params = fast_params(config, weights.params)
    logits = jax.jit(lambda images: fast_forward(config, params, images).logits)

    shape = jax.export.symbolic_shape(f"batch, {config.image_size}, {config.image_size}, 3")
    export = jax.export.export(logits, platforms=("cpu", "cuda", "rocm", "tpu"))
    storage.write(path, bytes(export(jax.ShapeDtypeStruct(shape, jnp.float32)).serialize()))
    description = describe(weights)
    storage.write_json(
        path.with_name(f"{path.name}.json"), description | {"format": "cait-jax StableHLO"}
    )
