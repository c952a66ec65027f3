"""One training step: finish the batch, take gradients by micro-batch, update."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from cait_jax import data, ops, sharding
from cait_jax.compilation import tuned_jit
from cait_jax.model.folding import cast_matrices, fast_forward, fold
from cait_jax.model.parameters import Params, flatten, unflatten
from cait_jax.training.losses import training_loss
from cait_jax.training.optimizer import is_trained, make_optimizer, schedule
from cait_jax.training.plan import Plan
from cait_jax.training.state import TrainState, abstract_state, shardings_of


class Report(NamedTuple):
    loss: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    learning_rate: Float[Array, ""]
    failures: Array
    votes: Bool[Array, " questions"]  # Whether any device said yes: hosts agree at no extra cost.


class _Rows(NamedTuple):
    images: Float[Array, "rows size size 3"]
    targets: Float[Array, "rows classes"]
    survivors: Bool[Array, "rows depth 2"]


def train_step(
    plan: Plan,
    state: TrainState,
    batch: data.TrainBatch,
    teacher_params: Params | None,
    votes: Bool[Array, "devices questions"],
) -> tuple[TrainState, Report]:
    noise_key, drop_key = jax.random.split(
        jax.random.fold_in(jax.random.key(state.seed), state.step)
    )
    images, targets = data.finish_batch(
        batch,
        noise_key,
        preprocessing=plan.preprocessing,
        augmentation=plan.config.augment,
        num_classes=plan.model.num_classes,
    )
    survivors = ops.draw_survivors(drop_key, plan.model.drop_path, len(images), plan.model.depth)
    rows = _Rows(images, targets, survivors)

    folded, unfold_gradients = jax.vjp(functools.partial(fold, plan.model), state.params)
    mean_gradients = sharding.on_each_device(
        functools.partial(_mean_gradients, plan), plan.mesh, rows_out=False
    )
    loss, gradients = mean_gradients((cast_matrices(plan.model, folded), teacher_params), rows)
    (gradients,) = unfold_gradients(gradients)

    rate, norm = jnp.asarray(schedule(plan)(state.step)), optax.tree.norm(gradients)
    updates, optimizer = make_optimizer(plan, rate).update(gradients, state.optimizer, state.params)
    params, ema = optax.apply_updates(state.params, updates), state.ema
    if decay := plan.config.train.ema_decay:
        ema = optax.incremental_update(params, ema, 1 - decay)

    finite = jnp.isfinite(loss) & jnp.isfinite(norm)
    kept = optax.tree.where(
        finite, (params, optimizer, ema), (state.params, state.optimizer, state.ema)
    )
    failures = jnp.where(finite, 0, state.failures + 1)
    state = TrainState(state.step + 1, state.seed, failures, *kept)
    return state, Report(loss, norm, rate, failures, votes.any(axis=0))


def _mean_gradients(
    plan: Plan, models: tuple[Params, Params | None], rows: _Rows
) -> tuple[Float[Array, ""], Params]:
    """Runs on each device. The devices meet once, after their last micro-batch."""
    params, teacher_params = models

    def share_of_loss(params: Params, rows: _Rows) -> Float[Array, ""]:
        params = unflatten(
            {
                path: value if is_trained(plan, path) else jax.lax.stop_gradient(value)
                for path, value in flatten(params).items()
            }
        )
        outputs = fast_forward(plan.model, params, rows.images, rows.survivors)
        teacher_logits = None
        if plan.teacher is not None and teacher_params is not None:
            teacher_logits = plan.teacher.logits(teacher_params, rows.images, plan.preprocessing)
        losses = training_loss(outputs, rows.targets, teacher_logits, plan.config.distill)
        return losses.sum() / plan.config.train.batch_size

    def accumulate(total: Any, rows: _Rows) -> tuple[Any, None]:
        return optax.tree.add(total, jax.value_and_grad(share_of_loss)(params, rows)), None

    microbatches = jax.tree.map(lambda x: x.reshape(-1, plan.microbatch_size, *x.shape[1:]), rows)
    zero = jnp.float32(0), optax.tree.zeros_like(params, jnp.float32)
    total, _ = jax.lax.scan(accumulate, zero, microbatches)
    # Over one CPU device, XLA would still copy every gradient to sum it.
    return jax.lax.psum(total, sharding.AXES) if plan.mesh.size > 1 else total


def trace_step(plan: Plan, teacher_params: Params | None = None) -> jax.stages.Traced:
    """The step for abstract arguments: `.lower().compile()` needs no data and no state."""
    by_rows, whole = sharding.by_rows(plan.mesh), sharding.replicated(plan.mesh)
    state = abstract_state(plan)
    shardings = shardings_of(state)
    step = tuned_jit(
        functools.partial(train_step, plan),
        in_shardings=(shardings, by_rows, whole, by_rows),
        out_shardings=(shardings, whole),
        donate_argnums=0,
    )
    batch = data.train_batch_spec(plan.config.train.batch_size, plan.model.image_size)
    teacher = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), teacher_params)
    votes = jax.ShapeDtypeStruct((plan.mesh.size, 2), jnp.bool_)
    return step.trace(state, batch, teacher, votes)
