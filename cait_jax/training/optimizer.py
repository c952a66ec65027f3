"""AdamW or Muon with warm-up and a cosine, and which parameters get how much of it."""

import functools

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from cait_jax.model.network import HEADS
from cait_jax.model.parameters import Params, flatten, unflatten
from cait_jax.training.plan import Plan


def schedule(plan: Plan) -> optax.Schedule:
    train, peak = plan.config.train, plan.learning_rate
    return optax.warmup_cosine_decay_schedule(
        init_value=min(train.start_learning_rate, peak),
        peak_value=peak,
        warmup_steps=plan.warmup_steps,
        decay_steps=plan.steps,
        end_value=min(train.final_learning_rate, peak),
    )


def make_optimizer(plan: Plan, rate: Float[Array, ""] | float) -> optax.GradientTransformation:
    """The rate comes from outside, so that the schedule follows the run's own step count."""
    train = plan.config.train
    rule = optax.adamw(rate, weight_decay=train.weight_decay, mask=decay_mask)
    if train.optimizer == "muon":
        # At Adam's usual size of update, so that one rate and one decay serve both.
        muon = optax.contrib.muon(
            rate,
            weight_decay=train.weight_decay,
            muon_weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(1, 2),
            consistent_rms=0.2,
        )
        rule = optax.partition({"muon": muon, "adamw": rule}, functools.partial(_rules, plan))
    return optax.chain(
        optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity(),
        rule,
        optax.stateless(
            lambda updates, _: jax.tree.map(
                lambda u, f: u * f, updates, rate_factors(plan, updates)
            )
        ),
    )


def _rules(plan: Plan, params: Params) -> Params:
    """Muon is for the blocks' linear layers; everything else stays with AdamW."""

    def rule(path: str) -> str:
        in_block = path.partition("/")[0] in plan.model.stacks
        return "muon" if in_block and path.endswith("/kernel") else "adamw"

    return unflatten({path: rule(path) for path in flatten(params)})


def decay_mask(params: Params) -> Params:
    """Matrices only, the head-mixing ones included. By name: stacking adds an axis to vectors."""
    return unflatten({path: path.endswith("kernel") for path in flatten(params)})


def is_trained(plan: Plan, path: str) -> bool:
    return not plan.config.train.freeze_backbone or path.partition("/")[0] in HEADS


def rate_factors(plan: Plan, params: Params) -> Params:
    """What each parameter's learning rate is multiplied by."""
    train, model = plan.config.train, plan.model
    # How many layers lie between a part and the head. Tokens go with the block they join.
    below = model.total_depth
    distance: dict[str, np.ndarray] = {"embedding": np.array(below + 1)}
    for stack, length in model.stacks.items():
        distance[stack], below = below - np.arange(length), below - length
    distance["class_token"] = distance[list(model.stacks)[-1]][0] + 1
    early = model.distillation_token == "early"
    distance["distillation_token"] = distance["embedding" if early else "class_token"]

    def factor(path: str, rank: int) -> np.ndarray:
        part, *inner = path.split("/")
        value = train.layer_decay ** distance.get(part.removesuffix("_position"), np.array(0))
        if inner[1:2] == ["out"]:
            value = value * train.last_layer_rate
        if inner and inner[0].startswith("gamma"):
            value = value * train.gamma_rate
        value = np.asarray(value * is_trained(plan, path), np.float32)
        return value.reshape(value.shape + (1,) * (rank - value.ndim))

    return unflatten({path: factor(path, leaf.ndim) for path, leaf in flatten(params).items()})
