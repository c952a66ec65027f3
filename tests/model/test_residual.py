import math

import jax
import numpy as np
import pytest

import cait_jax as cait
from cait_jax.model.blocks import ClassAttentionBlock, SelfAttentionBlock
from cait_jax.model.network import CaiT
from cait_jax.model.parameters import flatten, init_params
from tests.helpers import assert_close, random_images, random_model, tiny_config

DEPTH, WIDTH = 6, 64
FIXUP = 0.02 * (2 * (DEPTH + 2)) ** -0.5
T_FIXUP = 0.67 * DEPTH**-0.25
SQUARE, OBLONG = WIDTH**-0.5, (2 / (5 * WIDTH)) ** 0.5  # Xavier's deviations
PLAIN = (0.02,) * 7
STARTS = {  # γ's names, shape and value; the std of q, k, v, out, the MLP's two, and the head
    "none": ((), (), None, PLAIN),
    "layerscale": (("gamma_1", "gamma_2"), (WIDTH,), 0.1, PLAIN),
    "scalar": (("gamma_1", "gamma_2"), (), 0.1, PLAIN),
    "rezero": (("gamma",), (), 0, PLAIN),
    "skipinit": (("gamma_1", "gamma_2"), (), 0, PLAIN),
    "fixup": (("gamma_1", "gamma_2"), (), 1, (FIXUP, FIXUP, FIXUP, 0, FIXUP, 0, 0)),
    "t_fixup": (
        *((), (), None),
        (SQUARE, SQUARE, *[T_FIXUP * SQUARE] * 2, *[T_FIXUP * OBLONG] * 2, 0.02),
    ),
    "small_init": ((), (), None, (0.02, 0.02, 0.02, 0.002, 0.02, 0.002, 0.02)),
}
FORMS = [(name, "layer_norm") for name in STARTS] + [("fixup", "none"), ("rezero", "none")]


def start(**settings):
    config = tiny_config(depth=DEPTH, width=WIDTH, num_classes=200, **settings)
    return flatten(jax.device_get(init_params(config, jax.random.key(0))))


@pytest.mark.parametrize("residual", cait.SCHEMES)
def test_scheme_starts_as_defined(residual):
    names, shape, value, deviations = STARTS[residual]
    params = start(residual=residual)
    gammas = {path: gamma for path, gamma in params.items() if "gamma" in path}
    assert set(gammas) == {f"{s}/{name}" for s in ("blocks", "class_blocks") for name in names}
    for gamma in gammas.values():
        assert gamma.shape[1:] == shape
        assert (gamma == np.float32(value)).all()
    matrices = np.split(params["blocks/attention/qkv/kernel"], 3, axis=-1)
    matrices += [params[f"blocks/{n}/kernel"] for n in ("attention/out", "mlp/hidden", "mlp/out")]
    measured = [matrix.std() for matrix in (*matrices, params["head/kernel"])]
    assert measured == pytest.approx(deviations, rel=0.03)


def test_the_original_forms_have_no_norms():
    fixup, t_fixup = start(residual="fixup", norm="none"), start(residual="t_fixup", norm="none")
    assert not [path for path in (*fixup, *t_fixup) if "norm" in path]
    assert (fixup["blocks/mlp/out/input_bias"] == np.zeros(DEPTH)).all()
    bound = np.abs(t_fixup["embedding/kernel"]).max()
    assert bound == pytest.approx((9 * DEPTH) ** -0.25 * 48**-0.5, rel=0.01)


def linear(p, x):
    return (x + p.get("input_bias", 0)) @ p["kernel"] + p["bias"]


def norm(p, x):
    if p is None:
        return x
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    return x * p["scale"] + p["bias"]


def mlp(p, x):
    x = linear(p["hidden"], x)
    return linear(p["out"], x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2)


def attention(p, q, k, v, heads=4):
    q, k, v = (x.reshape(len(x), heads, -1) for x in (q, k, v))
    logits = np.einsum("qhc,khc->qkh", q, k) / q.shape[-1] ** 0.5
    if "logits_kernel" in p:
        logits = logits @ p["logits_kernel"] + p["logits_bias"]
    weights = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    if "weights_kernel" in p:
        weights = weights @ p["weights_kernel"] + p["weights_bias"]
    return linear(p["out"], np.einsum("qkh,khc->qhc", weights, v).reshape(len(q), -1))


@pytest.mark.parametrize(
    ("residual", "kind", "talking_heads"), [(*f, True) for f in FORMS] + [("none", "none", False)]
)
def test_blocks_follow_their_equations(residual, kind, talking_heads):
    model = random_model(residual=residual, norm=kind, talking_heads=talking_heads)
    tokens = np.random.default_rng(0).standard_normal((6, 24), np.float32)

    def finish(p, x, attended):
        x = x + p.get("gamma_1", p.get("gamma", 1)) * attended
        return x + p.get("gamma_2", p.get("gamma", 1)) * mlp(p["mlp"], norm(p.get("norm_2"), x))

    p = jax.tree.map(lambda x: np.asarray(x)[1], model.params["blocks"])
    qkv = np.split(linear(p["attention"]["qkv"], norm(p.get("norm_1"), np.float64(tokens))), 3, -1)
    ours, _ = jax.jit(SelfAttentionBlock(model.config).apply)({"params": p}, tokens[None], None)
    assert_close(ours[0], finish(p, tokens, attention(p["attention"], *qkv)), 1e-4)

    p = jax.tree.map(lambda x: np.asarray(x)[1], model.params["class_blocks"])
    z = norm(p.get("norm_1"), np.float64(tokens))
    q, k, v = (linear(p["attention"][name], z) for name in ("query", "key", "value"))
    block = jax.jit(ClassAttentionBlock(model.config).apply)
    ours, _ = block({"params": p}, tokens[None, :1], tokens[None, 1:])
    assert_close(ours[0], finish(p, tokens[:1], attention(p["attention"], q[:1], k, v)), 1e-4)


@pytest.mark.parametrize(
    "settings",
    [{}, {"residual": "rezero"}, {"class_token": "insert", "class_token_layer": 1}],
)
def test_folding_keeps_the_logits(settings):
    model = random_model(**settings)
    without = cait.fold_layerscale(model)
    assert not [path for path in flatten(without.params) if "gamma" in path]
    expected = CaiT(model.config).apply({"params": model.params}, random_images()).logits
    assert_close(without(random_images()), expected, 1e-5)


def test_folding_absorbs_the_scalar_biases_of_fixup():
    model = random_model(residual="fixup", norm="none", depth=1, class_attention_depth=1)
    expected = CaiT(model.config).apply({"params": model.params}, random_images()).logits
    assert_close(model(random_images()), expected, 1e-5 * np.abs(expected).max())


def test_a_scheme_of_ones_own(monkeypatch):
    monkeypatch.setitem(cait.SCHEMES, "half", cait.Scheme("branch", start=0.5))
    assert (start(residual="half")["blocks/gamma_2"] == 0.5).all()
    monkeypatch.setitem(cait.SCHEMES, "half", cait.Scheme("branch", start=0.25))
    assert (start(residual="half")["blocks/gamma_2"] == 0.25).all()
