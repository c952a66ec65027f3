"""Running a network on any number of images with a handful of compiled shapes."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from cait_jax.compilation import tuned_jit
from cait_jax.model.config import ModelConfig
from cait_jax.model.cost import inference_batch_size
from cait_jax.model.parameters import Params

Readout = Callable[[ModelConfig, Params, Any], Array]


def run(
    readout: Readout,
    config: ModelConfig,
    params: Params,
    images: Shaped[Array | np.ndarray, "batch size size 3"],
) -> Shaped[Array, "batch ..."]:
    """`readout(config, params, images)`, in chunks that fit, each padded to a power of two."""
    if not _is_outermost() or is_traced((params, images)):
        return _nested(readout)(config, params, images)
    most, least, on_cpu = inference_batch_size(config), 1, jax.default_backend() == "cpu"
    if on_cpu and len(images) <= most:
        # One chunk's small operations leave cores idle, which a second chunk fills.
        most = least = _power_of_two((len(images) + 1) // 2)

    def one(chunk: Any) -> Array:
        count = len(chunk)
        padding = max(_power_of_two(count), least) - count
        if not padding:
            return _outermost(readout)(config, params, chunk)
        pad = np.pad if isinstance(chunk, np.ndarray) else jnp.pad
        return one(pad(chunk, ((0, padding), (0, 0), (0, 0), (0, 0))))[:count]

    if len(images) <= most:
        return one(images)
    chunks = (images[start : start + most] for start in range(0, len(images), most))
    if not on_cpu:
        return jnp.concatenate([one(chunk) for chunk in chunks])
    with ThreadPoolExecutor(2) as pool:
        return jnp.concatenate(list(pool.map(lambda c: one(c).block_until_ready(), chunks)))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@functools.cache
def _outermost(readout: Readout) -> Readout:
    return tuned_jit(readout, static_argnums=0)


@functools.cache
def _nested(readout: Readout) -> Readout:
    return jax.jit(readout, static_argnums=0)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _is_outermost() -> bool:
    """Under `jit`, even an operation on constants gives a tracer."""
    return not is_traced(jax.device_put(np.int32(0)))
