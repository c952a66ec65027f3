import jax
import numpy as np
import optax
import pytest
from jax.extend.core import jaxprs_in_params

from cait_jax import ops
from cait_jax.model.config import VARIANTS, vit
from cait_jax.model.cost import multiply_adds
from cait_jax.model.folding import fast_forward, fast_params
from cait_jax.model.network import CaiT
from cait_jax.model.parameters import count_params, flatten, init_params, param_shapes
from cait_jax.weights import timm_names
from tests.helpers import FIXTURES, assert_close, random_images, random_model, tiny_config

PUBLISHED = {  # parameters, GMACs
    "cait_xxs24": (11_956_264, 2.5),
    "cait_xxs36": (17_299_720, 3.8),
    "cait_xs24": (26_560_648, 5.4),
    "cait_xs36": (38_557_432, 8.1),
    "cait_s24": (46_916_200, 9.4),
    "cait_s36": (68_220_712, 13.9),
    "cait_s48": (89_525_224, 18.5),
    "cait_m24": (185_850_088, 36.0),
    "cait_m36": (270_929_512, 53.4),
    "cait_m48": (356_008_936, 71.0),
    "deit_s": (22_050_664, 4.6),
}
RECORDED = {"image_size": 12, "patch_size": 4, "width": 16, "depth": 2, "heads": 4}


def as_written(config, params, images, survivors=None):
    return CaiT(config).apply({"params": params}, images, survivors)


def folded(config, params, images, survivors=None):
    return fast_forward(config, fast_params(config, params), images, survivors)


@pytest.mark.parametrize("name", PUBLISHED)
def test_size_matches_the_paper(name):
    parameters, gmacs = PUBLISHED[name]
    assert count_params(param_shapes(VARIANTS[name])) == parameters
    assert multiply_adds(VARIANTS[name]) / 1e9 == pytest.approx(gmacs, rel=0.02)


def products_in(jaxpr):
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            shape = equation.invars[0].aval.shape
            total += equation.outvars[0].aval.size * np.prod([shape[i] for i in summed], dtype=int)
        for inner in list(jaxprs_in_params(equation.params))[:1]:  # One branch of a choice.
            total += equation.params.get("length", 1) * products_in(inner)
    return total


@pytest.mark.parametrize(
    "design",
    [
        {"distillation_token": "late"},
        {"class_token": "insert", "talking_heads": False},
        {"class_token": "insert", "class_token_layer": 2, "distillation_token": "early"},
        {"class_token": "average"},
    ],
)
def test_the_cost_counts_the_products_that_the_network_has(design):
    config = tiny_config(attention="reference", **design)
    program = jax.make_jaxpr(CaiT(config).apply)({"params": param_shapes(config)}, random_images(1))
    assert multiply_adds(config) == products_in(program.jaxpr)


@pytest.mark.parametrize("forward", [as_written, folded])
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("cait", tiny_config(**RECORDED)),
        ("deit", vit(**RECORDED, num_classes=7, distillation_token="early", precision="float32")),
    ],
)
def test_logits_and_gradients_match_timm(name, config, forward):
    recorded = np.load(FIXTURES / f"{name}.npz")
    weights, gradients = (
        {key.removeprefix(part): recorded[key] for key in recorded if key.startswith(part)}
        for part in ("weights/", "gradients/")
    )

    def loss(params):
        logits = forward(config, params, recorded["images"]).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.arange(3)).sum(), logits

    ours, logits = jax.jit(jax.grad(loss, has_aux=True))(
        timm_names.from_timm(config, weights, name)
    )
    assert_close(logits, recorded["logits"], 1e-4)
    assert_close(timm_names.to_timm(config, ours), gradients, 1e-4)


def test_initialisation_is_the_authors():
    config = tiny_config(depth=20, width=64, heads=16, image_size=64, num_classes=100)
    for path, value in flatten(jax.device_get(init_params(config, jax.random.key(0)))).items():
        assert value.dtype == np.float32
        if path in ("embedding/kernel", "embedding/bias"):
            assert 0.9 < np.abs(value).max() * 48**0.5 <= 1
        elif path.endswith(("kernel", "positions", "token")):
            assert value.std() == pytest.approx(0.02, rel=4 / value.size**0.5), path
        else:
            start = 1e-5 if "gamma" in path else 1 if path.endswith("scale") else 0
            assert (value == np.float32(start)).all(), path


def test_class_attention_leaves_the_patches_untouched():
    model = random_model()
    outputs = as_written(model.config, model.params, random_images())
    changed = jax.tree.map(
        lambda x: x + 1, {k: model.params[k] for k in ("class_token", "class_blocks")}
    )
    other = as_written(model.config, model.params | changed, random_images())
    np.testing.assert_array_equal(other.patches, outputs.patches)
    assert np.abs(other.logits - outputs.logits).max() > 0.01


@pytest.mark.parametrize("layer", [0, 2])
def test_an_inserted_token_matters_only_from_its_layer_on(layer):
    model = random_model(class_token="insert", class_token_layer=layer)
    moved = model.replace(params=model.params | {"class_token": -model.params["class_token"]})
    before, after = (m.diagnostics(random_images())["branch_ratio"] for m in (model, moved))
    np.testing.assert_array_equal(before[:layer], after[:layer])
    assert (before[layer:] != after[layer:]).all()
    patches = [as_written(m.config, m.params, random_images()).patches for m in (model, moved)]
    assert np.abs(patches[0] - patches[1]).max() > 1e-3


def test_recomputing_and_skipping_dropped_images_change_no_gradient():
    model, images = random_model(drop_path=0.3), random_images(32)
    survivors = ops.draw_survivors(jax.random.key(0), 0.3, 32, 3)

    def gradients(config, *parts):
        def loss(params):
            return sum(folded(config, params, images[p], survivors[p]).logits.sum() for p in parts)

        return jax.tree.map(lambda x: x / 32, jax.jit(jax.grad(loss))(model.params))

    masked = gradients(model.config, slice(16), slice(16, 32))  # Half a group skips nothing.
    assert_close(gradients(tiny_config(drop_path=0.3, remat=True), slice(32)), masked, 1e-5)


def test_a_tiny_branch_survives_bfloat16():
    config = tiny_config(precision="bfloat16", layerscale_init=1e-5)
    params = init_params(config, jax.random.key(0))
    without = params | {"blocks": jax.tree.map(np.zeros_like, params["blocks"])}
    patches = [folded(config, p, random_images()).patches for p in (params, without)]
    assert 0 < np.abs(patches[0] - patches[1]).max() < 1e-5


@pytest.mark.parametrize("settings", [{}, {"image_size": 44}, {"talking_heads": False}])
def test_bfloat16_is_close_to_float32(settings):
    def gradient(precision):
        model = random_model(precision=precision, **settings)
        images = random_images(size=model.config.image_size)
        tree = jax.jit(jax.grad(lambda model: model(images).sum()))(model)
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])

    rough, exact = gradient("bfloat16"), gradient("float32")
    assert 0 < np.linalg.norm(rough - exact) < 0.03 * np.linalg.norm(exact)
