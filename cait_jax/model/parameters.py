"""Parameters are plain nested dicts of float32 arrays; a stack's have a leading block axis."""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import PRNGKeyArray

from cait_jax.model.config import ModelConfig
from cait_jax.model.network import CaiT

Params = dict[str, Any]

# Compiler options for drawing parameters: optimising the generator takes longer than running it.
RUN_ONCE = {"xla_backend_optimization_level": 1}


@functools.partial(jax.jit, static_argnums=0)
def init_params(config: ModelConfig, key: PRNGKeyArray) -> Params:
    images = jnp.zeros((1, config.image_size, config.image_size, 3))
    return CaiT(replace(config, attention="reference")).init({"params": key}, images)["params"]


def param_shapes(config: ModelConfig) -> Params:
    """The same tree, of shapes and types, without drawing anything."""
    return jax.eval_shape(lambda: init_params(config, jax.random.key(0)))


def count_params(params: Params) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))


def flatten(params: Params) -> dict[str, Any]:
    """The leaves by path, such as `blocks/mlp/hidden/kernel`."""
    return traverse_util.flatten_dict(params, sep="/")


def unflatten(flat: dict[str, Any]) -> Params:
    return traverse_util.unflatten_dict(flat, sep="/")
