import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import cait_jax as cait
from cait_jax import data, sharding
from cait_jax.model import cost
from cait_jax.model.network import CaiT, Outputs
from cait_jax.model.parameters import flatten, param_shapes
from cait_jax.training.config import DistillConfig
from cait_jax.training.config_files import freeze
from cait_jax.training.losses import training_loss
from cait_jax.training.optimizer import decay_mask, rate_factors, schedule
from cait_jax.training.plan import make_plan
from cait_jax.training.state import initial_state
from cait_jax.training.step import trace_step
from cait_jax.weights.native import numbered_classes
from tests.helpers import assert_close, random_model, run_config

MODEL = {"depth": 2, "width": 48, "heads": 2, "patch_size": 14, "image_size": 28, "num_classes": 10}
SETTINGS = {"model.width": 48, "train.warmup_epochs": 0, "train.ema_decay": 0.75}


def plan_for(config, devices=1, fsdp=1, images=6000, memory=None):
    mesh = Mesh(np.reshape(jax.devices()[:devices], (-1, fsdp)), sharding.AXES)
    return make_plan(freeze(config), mesh, numbered_classes(10), images, memory)[0]


def one_step(plan, params):
    random = np.random.default_rng(0)
    batch = data.TrainBatch.zeros(32, 28)._replace(
        images=random.integers(0, 256, (32, 28, 28, 3), np.uint8),
        labels=random.integers(0, 10, 32, np.int32),
        indices=np.arange(32, dtype=np.int32),
        erase_box=np.tile(np.int32([2, 3, 12, 20]), (32, 1)),
        mix_weight=np.full(32, 0.7, np.float32),
    )
    step, state = trace_step(plan).lower().compile(), initial_state(plan, params)
    new, report = step(state, batch, None, np.zeros((plan.mesh.size, 2), bool))
    assert state.params["head"]["kernel"].is_deleted()
    return new, report, batch, step


def test_the_update_is_adamw_on_the_plain_model():
    plan, model = plan_for(run_config(SETTINGS)), random_model(**MODEL)
    state, report, batch, _ = one_step(plan, model.params)

    def loss(params):
        images = plan.preprocessing.normalize(batch.images)
        logits = CaiT(plan.model).apply({"params": params}, images).logits
        return -(jax.nn.log_softmax(logits) * (0.9 * np.eye(10)[batch.labels] + 0.01)).sum() / 32

    value, gradients = jax.jit(jax.value_and_grad(loss))(model.params)
    assert report.loss == pytest.approx(float(value), rel=1e-5)
    for path, g in flatten(jax.device_get(gradients)).items():
        old, clear = np.asarray(flatten(model.params)[path]), np.abs(g) > 1e-5
        new = old - 3e-3 * (np.sign(g) + 0.05 * old * path.endswith("kernel"))
        assert_close(np.asarray(flatten(state.params)[path])[clear], new[clear], 1e-5)
        assert_close(
            np.asarray(flatten(state.ema)[path])[clear], (0.75 * old + new / 4)[clear], 1e-5
        )


def test_muon_orthogonalises_each_blocks_matrices_and_leaves_the_rest_to_adamw():
    params = jax.device_get(random_model(**MODEL).params)
    adamw, *_ = one_step(plan_for(run_config(SETTINGS)), params)
    muon, *_ = one_step(plan_for(run_config(SETTINGS | {"train.optimizer": "muon"}), 2, 2), params)
    gradients = flatten(jax.device_get(adamw.optimizer[1][0].mu))  # Up to a factor.
    for path, new in flatten(jax.device_get(muon.params)).items():
        if not re.fullmatch(r"(class_)?blocks/.*/kernel", path):
            clear = np.abs(gradients[path]) > 1e-6
            assert_close(new[clear], np.asarray(flatten(adamw.params)[path])[clear], 1e-5)
            continue
        u, s, v = np.linalg.svd(gradients[path], full_matrices=False)
        s /= np.linalg.norm(s, axis=-1, keepdims=True)
        for _ in range(5):  # What Newton-Schulz does to the singular values.
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        old, size = flatten(params)[path], 0.2 * max(new.shape[1:]) ** 0.5
        assert_close(new, old - 3e-3 * (size * (u * s[:, None]) @ v + 0.05 * old), 1e-5)


def test_devices_sharding_and_microbatches_give_the_same_update():
    """Even with mixing, erasing and stochastic depth on."""
    recipe = {"model.drop_path": 0.2, "augment.mixup": 0.8, "augment.erase_probability": 0.25}
    params = random_model(**MODEL).params
    expected, *_ = one_step(plan_for(run_config(SETTINGS | recipe)), params)
    for devices, fsdp, microbatch in ((8, 1, None), (8, 4, 2), (1, 1, 8)):
        config = run_config(SETTINGS | recipe | {"train.microbatch_size": microbatch})
        state, _, _, step = one_step(plan_for(config, devices, fsdp), params)
        assert_close(state.optimizer, expected.optimizer, 1e-6)
        for tree in (state.params, state.ema, state.optimizer[1][0].nu):
            kernel = tree["blocks"]["mlp"]["hidden"]["kernel"]
            assert kernel.addressable_shards[0].data.size * fsdp == kernel.size
        assert not re.search(r"all-reduce\(.*op_name=\"[^\"]*while", step.as_text())


def test_a_gradient_that_is_not_finite_changes_nothing():
    params = random_model(**MODEL).params
    params["head"]["kernel"] *= 1e38
    state, report, *_ = one_step(plan_for(run_config(SETTINGS)), params)
    assert (int(state.step), int(report.failures)) == (1, 1)
    assert_close((state.params, state.ema), (params, params), 0)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(state.optimizer))


def test_the_papers_schedule_and_decay():
    plan = plan_for(cait.get_config("cait_s24"), images=1024 * 100)
    rates = [float(schedule(plan)(step)) for step in (0, 250, 500, 20_250, 40_000)]
    assert rates == pytest.approx([1e-6, 5.005e-4, 1e-3, 5.05e-4, 1e-5], rel=1e-3)
    decayed = {
        p.partition("/")[2] for p, on in flatten(decay_mask(param_shapes(plan.model))).items() if on
    }
    layers = ("qkv", "query", "key", "value", "out")
    assert decayed == {
        *("kernel", "mlp/hidden/kernel", "mlp/out/kernel"),
        *("attention/logits_kernel", "attention/weights_kernel"),
        *(f"attention/{layer}/kernel" for layer in layers),
    }
    assert plan_for(cait.get_config("cait_s24", {"model.norm": "none"})).warmup_steps == 0


def test_rate_factors():
    settings = {"train.layer_decay": 0.5, "train.last_layer_rate": 3, "train.gamma_rate": 0}
    plan = plan_for(run_config(settings))
    factors = {
        p: f.ravel().tolist()
        for p, f in flatten(rate_factors(plan, param_shapes(plan.model))).items()
    }
    assert (factors["head/kernel"], factors["embedding/positions"]) == ([1], [1 / 32])
    assert factors["blocks/mlp/hidden/kernel"] == [1 / 16, 1 / 8]
    assert factors["class_blocks/attention/out/bias"] == [3 / 4, 3 / 2]
    assert factors["blocks/gamma_1"] == [0, 0]


@pytest.mark.parametrize("memory", [None, cost.ASSUMED_DEVICE_BYTES])
def test_the_shipped_batch_fits_on_one_device(memory):
    plan = plan_for(cait.get_config("cait_s24", {"precision": "float32"}), memory=memory)
    used = trace_step(plan).lower().compile().memory_analysis()
    assert used.argument_size_in_bytes + used.temp_size_in_bytes < (memory or 4 * 2**30)


def test_losses_by_hand():
    def loss(heads, teacher=None, **settings):
        outputs = Outputs(np.log(np.float32([heads])), None, None)
        teacher = teacher and np.log(np.float32([teacher]))
        return float(
            training_loss(outputs, np.float32([[1, 0]]), teacher, DistillConfig(**settings))[0]
        )

    assert loss([[3, 1]]) == pytest.approx(-math.log(3 / 4))
    assert loss([[3, 1]], [1, 2]) == pytest.approx(-(math.log(3 / 4) + math.log(1 / 4)) / 2)
    assert loss([[3, 1], [1, 4]], [1, 2]) == pytest.approx(-(math.log(3 / 4) + math.log(4 / 5)) / 2)
    # At temperature 2, odds of 9:1 and 1:4 become 3:1 and 1:2.
    divergence = 1 / 3 * math.log((1 / 3) / (3 / 4)) + 2 / 3 * math.log((2 / 3) / (1 / 4))
    soft = loss([[9, 1]], [1, 4], loss="soft", temperature=2)
    assert soft == pytest.approx((-math.log(0.9) + 4 * divergence) / 2, rel=1e-5)
