"""Our side: `model(images)`, or the very step that `cait.train` runs for the shipped config."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cait_jax as cait
from cait_jax import data, sharding
from cait_jax.model import cost
from cait_jax.model.folding import fast_forward, fast_params
from cait_jax.training.config_files import freeze
from cait_jax.training.plan import check, make_plan
from cait_jax.training.state import initial_state
from cait_jax.training.step import trace_step
from experiments.benchmark.protocol import Case, given_case, per_second, serve


def training_step(case: Case, params: Any) -> Callable[[], Any]:
    """Unlike timm's, it also normalises, erases and mixes the batch, and keeps an EMA."""
    overrides = {"model.image_size": case.size, "train.batch_size": case.batch}
    config = freeze(cait.get_config(case.variant, overrides | {"precision": case.precision}))
    classes = data.imagenet_class_names()
    plan, _ = make_plan(config, check(config), classes, 1_281_167, cost.device_bytes())
    step, state = trace_step(plan).lower().compile(), initial_state(plan, params)

    random, batch = np.random.default_rng(0), data.TrainBatch.zeros(case.batch, case.size)
    batch = batch._replace(
        images=random.integers(0, 256, batch.images.shape, np.uint8),
        labels=random.integers(0, 1000, case.batch, np.int32),
    )
    batch, votes = sharding.to_global((batch, np.zeros((plan.mesh.size, 2), bool)), plan.mesh)

    def call() -> Any:
        nonlocal state
        state, report = step(state, batch, None, votes)
        return jax.device_get(report)  # As the loop does after each step.

    return call


def activation_bytes(model: cait.Classifier, case: Case) -> int:
    """What one more image adds to the arrays that are kept for the backward pass."""

    def kept(count: int) -> int:
        forward = functools.partial(fast_forward, model.config, images=case.images(count))
        saved = jax.eval_shape(
            lambda p: jax.vjp(forward, fast_params(model.config, p))[1], model.params
        )
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(saved))

    return kept(2) - kept(1)


def product_rate(case: Case) -> float:
    # On a CPU, a width of 2048 can be a quarter slower.
    size = 1536 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), case.precision)
    product = jax.jit(functools.partial(jnp.dot, precision="highest"))
    call = functools.partial(product, matrix, matrix)
    return 2 * size**3 * max(per_second(call, jax.block_until_ready) for _ in range(4))


def hardware() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    names = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    ]
    return f"{os.cpu_count()} cores of {names[0].partition(': ')[2]}"


def main() -> None:
    case = given_case()
    model = cait.load(case.folder, precision=case.precision)
    if case.training:
        call = training_step(case, model.params)
    else:
        call = functools.partial(model, jnp.asarray(case.images(case.batch)))
        jax.block_until_ready(call())
    logits = model(case.images(2)).tolist()

    def facts() -> dict[str, Any]:
        jax.block_until_ready(call())  # Only now does a training step take its memory.
        return {
            "logits": logits,
            "activation_bytes": activation_bytes(model, case) if case.training else 0,
            "product_rate": product_rate(case),
            "hardware": hardware(),
            "versions": f"JAX {jax.__version__}",
            "attention": cost.attention_implementation(model.config),
        }

    serve(facts=facts, time=lambda: {"ours": case.batch * per_second(call, jax.block_until_ready)})


if __name__ == "__main__":
    main()
