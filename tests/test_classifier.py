import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

import cait_jax as cait
from cait_jax import inference
from cait_jax.classifier import _logits
from tests.helpers import TINY, assert_close, random_images, random_model, write_folder


def test_importing_starts_nothing():
    program = """
import sys, cait_jax
for name in cait_jax.__all__: getattr(cait_jax, name)
assert not {"tensorflow", "torch", "matplotlib"} & set(sys.modules)
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_create_takes_settings_and_names_a_wrong_one():
    model = cait.create("cait_s24", **TINY)
    assert model(random_images()).shape == (3, 7)
    assert "depth 3" in repr(model)
    with pytest.raises(cait.CaitError, match="Did you mean 'depth'"):
        cait.create("cait_s24", dept=3)
    with pytest.raises(cait.CaitError, match=r"model\.preprocess"):
        model(np.zeros((1, 12, 12, 3), np.uint8))


def test_works_under_jit_and_grad_and_sees_changed_params():
    model, images = random_model(), random_images()
    traced_first = jax.jit(model)(images)
    assert_close(model(images), traced_first, 1e-5)
    assert_close(jax.jit(lambda: model(images))(), traced_first, 1e-5)
    assert np.abs(jax.grad(lambda x: model(x).sum())(images)).min() > 0
    model.params["head"]["bias"] += 1
    assert_close(model(images), traced_first + 1, 1e-5)


def test_any_batch_size_needs_few_programs():
    model, images = random_model(depth=1), random_images(300)
    expected = model(images)
    before = inference._outermost(_logits)._cache_size()
    for count in range(9, 17):
        assert_close(model(images[:count]), expected[:count], 1e-5)
    assert inference._outermost(_logits)._cache_size() == before + 1
    assert_close(model(images[290:]), expected[290:], 1e-5)


def test_predict_one_many_and_broken(tmp_path, caplog):
    model = random_model(("a", "b", "c"))
    write_folder(tmp_path, {"x": 2, "y": 1})
    files = sorted(tmp_path.glob("*/*.png"))
    probabilities = jax.nn.softmax(model(model.preprocess(files[0])[None]))[0]
    expected = sorted(zip("abc", probabilities.tolist(), strict=True), key=lambda pair: -pair[1])
    for image in (files[0], str(files[0]), Image.open(files[0]), np.asarray(Image.open(files[0]))):
        assert model.predict(image) == [(n, pytest.approx(p, abs=1e-5)) for n, p in expected]

    whole = model.predict(tmp_path, top_k=1)
    (tmp_path / "bad.jpg").write_text("not a picture")
    assert model.predict([tmp_path / "bad.jpg", *files], top_k=1) == [[], *whole]
    assert "bad.jpg" in caplog.text
    with pytest.raises(cait.CaitError, match=r"bad\.jpg"):
        model.predict(tmp_path / "bad.jpg")


def test_a_notebook_shows_a_table_in_which_names_stay_text():
    card = random_model(("<b>", "plain"), talking_heads=False)._repr_html_()
    assert "&lt;b&gt;, plain" in card
    assert "standard, in float32" in card


def test_adapt_keeps_the_features():
    model = random_model()
    adapted = model.adapt(num_classes=37)
    assert adapted(random_images()).shape == (3, 37)
    features = model.features(random_images())
    assert_close(adapted.features(random_images()), features, 1e-6)
    head = jax.device_get(model.params["head"])
    assert_close(np.asarray(features) @ head["kernel"] + head["bias"], model(random_images()), 1e-5)


@pytest.mark.parametrize(
    ("settings", "layers"), [({}, 2), ({"class_token": "insert", "class_token_layer": 2}, 1)]
)
def test_attention_maps_follow_the_patches(settings, layers):
    model, images = random_model(**settings), random_images()
    model.params["embedding"]["positions"] *= 0
    logits, maps = model(images), model.attention_maps(images)
    assert maps.shape == (3, layers, 4, 3, 3)
    assert ((maps.sum((-1, -2)) < 1) & (maps.min((-1, -2)) > 0)).all()
    assert_close(model.attention_maps(np.roll(images, 4, axis=2)), np.roll(maps, 1, axis=-1), 1e-5)
    assert_close(model(images), logits, 0)


def test_diagnostics():
    model = random_model(depth=1, class_token="average")
    block = model.params["blocks"]
    block["attention"]["out"]["kernel"] *= 0  # The branch is now γ ⊙ bias for every patch.
    model.params["embedding"]["kernel"] *= 0
    stream = model.params["embedding"]["positions"] + model.params["embedding"]["bias"][None]
    branch = 3 * np.linalg.norm(block["gamma_1"] * block["attention"]["out"]["bias"])
    found = model.diagnostics(random_images())
    assert found["branch_ratio"][0, 0] == pytest.approx(branch / np.linalg.norm(stream), rel=1e-5)
    assert found["gamma_std"][0, 1] == pytest.approx(float(block["gamma_2"].std()), rel=1e-5)
    with pytest.raises(cait.CaitError, match="no class token"):
        model.attention_maps(random_images())
