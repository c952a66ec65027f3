"""Everything that changes from step to step, created already sharded."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int

from cait_jax import sharding
from cait_jax.model.parameters import RUN_ONCE, Params, init_params, param_shapes
from cait_jax.training.optimizer import make_optimizer
from cait_jax.training.plan import Plan
from cait_jax.training.programs import compiled


class TrainState(NamedTuple):
    step: Int[Array, ""]
    seed: Int[Array, ""]  # Here and not in the program, so that all seeds share one compile.
    failures: Int[Array, ""]  # Steps in a row whose loss or gradient was not finite.
    params: Params
    optimizer: optax.OptState
    ema: Params | None


def abstract_state(plan: Plan) -> TrainState:
    """The state's shapes, types and shardings."""
    shapes = jax.eval_shape(lambda params: _fresh(plan, 0, params), param_shapes(plan.model))
    return jax.tree.map(
        lambda leaf, layout: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=layout),
        shapes,
        sharding.fsdp_shardings(shapes, plan.mesh),
    )


def shardings_of(state: TrainState) -> TrainState:
    return jax.tree.map(lambda leaf: leaf.sharding, state)


def initial_state(plan: Plan, params: Params | None = None) -> TrainState:
    """Step 0, from `params` or from a random draw."""
    shardings = shardings_of(abstract_state(plan))
    if params is not None:
        params = sharding.to_devices(params, shardings.params)

    def create(seed: Int[Array, ""], params: Params | None) -> TrainState:
        return _fresh(plan, seed, params or init_params(plan.model, jax.random.key(seed)))

    arguments = np.int32(plan.config.seed), params
    program = jax.jit(create, out_shardings=shardings, compiler_options=RUN_ONCE)
    return compiled(program.trace(*arguments))(*arguments)


def _fresh(plan: Plan, seed: Int[Array, ""] | int, params: Params) -> TrainState:
    zero = jnp.zeros((), jnp.int32)
    optimizer = make_optimizer(plan, 0.0).init(params)
    ema = params if plan.config.train.ema_decay else None
    return TrainState(zero, jnp.int32(seed), zero, params, optimizer, ema)
