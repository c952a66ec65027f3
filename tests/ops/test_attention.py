"""One suite for every back end. The kernels run in Pallas's interpreters."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from cait_jax.ops import check, mosaic_gpu, pallas_tpu, reference, xla
from cait_jax.ops.check import TOLERANCE, errors, random_problem


def on_gpu_interpreter(qkv, mixing, detect_races=False):
    if jax.__version_info__ < (0, 12):
        pytest.skip("This JAX's GPU interpreter lacks Hopper's matrix instruction.")
    return mosaic_gpu.attend(qkv, mixing, plgpu.InterpretGPUParams(detect_races=detect_races))


def on_tpu_interpreter(qkv, mixing):
    return pallas_tpu.attend(qkv, mixing, pltpu.InterpretParams())


BACK_ENDS = {"xla": xla.attend, "mosaic_gpu": on_gpu_interpreter, "pallas_tpu": on_tpu_interpreter}
# Each back end in the widest type it has, where rounding hides least.
WIDEST = [("xla", "float32"), ("mosaic_gpu", "bfloat16"), ("pallas_tpu", "float32")]


def assert_matches_reference(attend, problem):
    tolerance = TOLERANCE[problem[0].dtype.name]
    wrong = {
        name: error for name, error in errors(attend, problem).items() if not error < tolerance
    }
    assert not wrong


@pytest.mark.parametrize(("name", "dtype"), WIDEST)
@pytest.mark.parametrize(
    ("batch", "tokens", "heads"),
    [(1, 196, 4), (2, 5, 4), (1, 32, 8), (1, 33, 16)],
)
def test_values_and_gradients(name, dtype, batch, tokens, heads):
    assert_matches_reference(BACK_ENDS[name], random_problem(batch, tokens, heads, dtype))


def test_two_gpu_warpgroups_do_not_race(capfd):
    """Three steps, so that they use each box for posting weights, and one of them again."""
    attend = functools.partial(on_gpu_interpreter, detect_races=True)
    assert_matches_reference(attend, random_problem(1, 67, 6, "bfloat16"))
    assert "RACE" not in capfd.readouterr().out


@pytest.mark.parametrize(("name", "tokens"), [("xla", 37), ("xla", 67), ("pallas_tpu", 37)])
def test_bfloat16(name, tokens):
    assert_matches_reference(BACK_ENDS[name], random_problem(2, tokens, 6, "bfloat16"))


@pytest.mark.parametrize(("tokens", "heads"), [(301, 6), (576, 8), (784, 16)])
def test_a_cpu_takes_many_queries_in_runs(tokens, heads):
    """Of these, 301 leaves the last run short."""
    assert_matches_reference(xla.attend, random_problem(2, tokens, heads, "float32"))


@pytest.mark.parametrize(
    ("name", "dtype", "tokens"), [*((*case, 37) for case in WIDEST), ("xla", "float32", 67)]
)
def test_large_logits(name, dtype, tokens):
    qkv, mixing, d_out = random_problem(1, tokens, 4, dtype)
    mixing = mixing._replace(logits_kernel=40 * mixing.logits_kernel)  # exp() overflows at 89.
    assert_matches_reference(BACK_ENDS[name], (qkv, mixing, d_out))


@pytest.mark.filterwarnings("ignore:invalid value")  # In rows of padding, which are not stored.
@pytest.mark.parametrize(("name", "dtype"), WIDEST)
def test_padding_stays_out_of_the_softmax_and_the_bias(name, dtype):
    """Real logits are near -110, far below a zero key's, and the bias outweighs the softmax."""
    qkv, mixing, d_out = random_problem(1, 37, 4, dtype)
    qkv = qkv.at[:, :, 0].add(2).at[:, :, 1].add(-2)
    mixing = mixing._replace(logits_kernel=jnp.ones((4, 4)), weights_bias=jnp.full(4, 0.25))
    found = errors(BACK_ENDS[name], (qkv, mixing, d_out))
    if dtype == "bfloat16":  # This gradient multiplies by q·k, whose digits the offset uses up.
        assert math.isfinite(found.pop("logits_kernel"))
    assert all(error < TOLERANCE[dtype] for error in found.values()), found


def test_check_passes_a_right_back_end_and_fails_a_wrong_one(monkeypatch, capsys):
    assert check.check_backends([(4, 9)])
    assert capsys.readouterr().out.splitlines()[-1].split()[3::4] == ["xla", "ok"]

    def transposed(qkv, mixing):
        return reference.attend(qkv, mixing._replace(weights_kernel=mixing.weights_kernel.T))

    monkeypatch.setattr(xla, "attend", transposed)
    assert not check.check_backends([(4, 9)])
    assert "WRONG" in capsys.readouterr().out
