"""Which back end runs on which device, and that each kernel lowers for its own from a CPU."""

import functools
import subprocess
import sys

import jax
import pytest

from cait_jax.errors import CaitError
from cait_jax.ops import attention
from cait_jax.ops.check import random_problem, with_gradients
from cait_jax.training.config_files import freeze, get_config
from cait_jax.training.plan import check, make_plan
from cait_jax.training.step import trace_step

H100, TPU = "NVIDIA H100 80GB HBM3", "TPU v5 lite"
TARGETS = {
    "mosaic_gpu": (H100, "cuda", "mosaic_gpu_v2"),
    "pallas_tpu": (TPU, "tpu", "tpu_custom_call"),
}
needs_mosaic_gpu = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="JAX is too old")
KERNELS = [pytest.param("mosaic_gpu", marks=needs_mosaic_gpu), "pallas_tpu"]


def choose(name, kind, **shape):
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform="any")
    shape = {"tokens": 196, "heads": 8, "channels": 48, "dtype": "bfloat16"} | shape
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)
    ):
        return attention.choose_implementation(name, **shape)


@needs_mosaic_gpu
def test_auto_is_the_kernel_where_it_is_proven():
    assert choose("auto", H100) == "mosaic_gpu"


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("cpu", {}),
        (TPU, {}),
        ("NVIDIA A100-SXM4-80GB", {}),
        (H100, {"dtype": "float32"}),
        (H100, {"channels": 64}),
        (H100, {"tokens": 4}),
        (H100, {"heads": 16}),
    ],
)
def test_auto_is_xla_where_no_kernel_is_proven(kind, shape):
    assert choose("auto", kind, **shape) == "xla"


@pytest.mark.parametrize(
    ("name", "kind", "shape", "cause"),
    [
        ("mosaic", "cpu", {}, "Did you mean 'mosaic_gpu'"),
        ("mosaic_gpu", "cpu", {}, "Hopper GPU.*'cpu'.*auto"),
        ("mosaic_gpu", "NVIDIA B200", {}, "Hopper GPU"),
        ("mosaic_gpu", H100, {"heads": 12}, "has 12 of 48"),
        ("mosaic_gpu", H100, {"channels": 64}, "has 8 of 64"),
        ("mosaic_gpu", H100, {"dtype": "float32"}, "bfloat16, not float32"),
        ("pallas_tpu", H100, {}, "needs a TPU"),
        ("pallas_tpu", "TPU v4", {"heads": 16, "tokens": 784}, "MiB of vector memory"),
    ],
)
def test_naming_an_unfit_back_end_is_an_error(name, kind, shape, cause):
    with pytest.raises(CaitError, match=cause):
        choose(name, kind, **shape)


def test_an_old_jax_is_refused_and_not_chosen(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert choose("auto", H100) == "xla"
    with pytest.raises(CaitError, match=r"JAX 0\.11\.2 or newer"):
        choose("mosaic_gpu", H100)


def test_importing_loads_no_kernel():
    code = "import sys, cait_jax.ops; assert not [m for m in sys.modules if 'pallas_call' in m]"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def kernels_in(traced, name):
    _, platform, call = TARGETS[name]
    return traced.lower(lowering_platforms=(platform,)).as_text().count(f"custom_call @{call}")


@pytest.mark.parametrize("name", KERNELS)
def test_the_training_step_lowers(monkeypatch, name):
    """On a mesh with FSDP, in scans over micro-batches and blocks, and under recomputation."""
    monkeypatch.setattr(attention, "device_kind", lambda: TARGETS[name][0])
    settings = {
        "precision": "bfloat16",
        "model.attention": name,
        "model.depth": 2,
        "model.remat": True,
        "mesh.fsdp": 2,
        "train.batch_size": 32,
        "train.microbatch_size": 2,
    }
    config = freeze(get_config("cait_xxs24", settings))
    plan, _ = make_plan(config, check(config), ("cat", "dog"), 1000, None)
    assert kernels_in(trace_step(plan), name) >= 3  # Forward, forward again, and backward.


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("heads", "tokens"), [(8, 576), (16, 784)])
def test_the_largest_shapes_lower(monkeypatch, name, heads, tokens):
    """Lowering checks the GPU's shared memory and the TPU's block shapes; interpreters do not."""
    monkeypatch.setattr(attention, "device_kind", lambda: TARGETS[name][0])
    attend = functools.partial(attention.talking_heads_attention, implementation=name)
    problem = jax.eval_shape(lambda: random_problem(1, tokens, heads, "bfloat16"))
    assert kernels_in(jax.jit(functools.partial(with_gradients, attend)).trace(*problem), name) >= 2
