import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import cait_jax as cait
from tests.helpers import FIXTURES, assert_close, random_images, random_model

DEIT = {"class_token": "insert", "talking_heads": False, "residual": "none"}


@pytest.mark.parametrize(
    ("settings", "write"),
    [
        ({"residual": "rezero", "distillation_token": "late"}, cait.Classifier.save),
        ({"mlp_ratio": 2.0}, cait.Classifier.export_timm),
        (DEIT, cait.Classifier.export_timm),
        (DEIT | {"distillation_token": "early"}, cait.Classifier.export_timm),
    ],
)
def test_round_trip(settings, write, tmp_path):
    model = random_model(("=cat", "chien ñ"), **settings)
    write(model, tmp_path)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        again = cait.load(path, precision="float32")
        assert_close(again.params, model.params, 0)
        assert (again.class_names, again.preprocessing) == (model.class_names, model.preprocessing)
    assert_close(again(random_images()), model(random_images()), 0)


def test_a_bare_half_precision_file_tells_its_own_architecture(tmp_path):
    model = random_model(class_attention_depth=1)
    model.export_timm(tmp_path / "timm")
    tensors = safetensors.numpy.load_file(tmp_path / "timm/model.safetensors")
    halves = {name: value.astype("bfloat16") for name, value in tensors.items()}
    safetensors.numpy.save_file(halves, tmp_path / "bare.safetensors")
    bare = cait.load(tmp_path / "bare.safetensors", precision="float32")
    assert bare.config == model.config
    assert_close(bare.params, model.params, 0.01)


@pytest.mark.parametrize(
    ("write", "name"),
    [(cait.Classifier.save, "blocks/gamma_1"), (cait.Classifier.export_timm, "blocks.2.gamma_1")],
)
def test_a_wrong_tensor_is_named(write, name, tmp_path):
    write(random_model(), tmp_path)
    file = tmp_path / "model.safetensors"
    good = safetensors.numpy.load(file.read_bytes())
    for tensors, message in (
        ({k: v for k, v in good.items() if k != name}, f"{name} is missing"),
        (good | {"stray": good[name]}, "stray is unknown"),
        (good | {name: good[name][:1]}, f"{name} has shape"),
    ):
        safetensors.numpy.save_file(tensors, file)
        with pytest.raises(cait.CaitError, match=message):
            cait.load(tmp_path)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(cait.CaitError, match="Cannot read weights"):
        cait.load(tmp_path)


def test_refusals(tmp_path):
    model = random_model()
    with pytest.raises(cait.CaitError, match="timm has no architecture"):
        random_model(class_token="average").export_timm(tmp_path)
    with pytest.raises(cait.CaitError, match="holds no model"):
        cait.load(tmp_path)
    with pytest.raises(cait.CaitError, match="no model at"):
        cait.load("runs/frist")
    model.save(tmp_path)
    with pytest.raises(cait.CaitError, match="another kind"):
        model.export_timm(tmp_path)
    description = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(description | {"format_version": 2}))
    with pytest.raises(cait.CaitError, match="format version 2"):
        cait.load(tmp_path)


def test_a_hub_name_gives_imagenet_names_and_the_checkpoints_preprocessing(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--timm--cait_tiny/snapshots/abc"
    random_model(num_classes=1000).export_timm(snapshot)
    description = json.loads((snapshot / "config.json").read_text())
    del description["label_names"]
    description["pretrained_cfg"] |= {"crop_pct": 0.9, "mean": [0.5] * 3}
    (snapshot / "config.json").write_text(json.dumps(description))
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    model = cait.load("timm/cait_tiny")
    assert model.class_names[1] == "goldfish"
    assert (model.preprocessing.crop_ratio, model.preprocessing.mean) == (0.9, (0.5,) * 3)
    with pytest.raises(cait.CaitError, match="could not be downloaded"):
        cait.load("timm/absent")


def test_stablehlo_runs_at_any_batch_size_without_this_package(tmp_path):
    model, images = random_model(image_size=44), random_images(5, 44)
    model.export_stablehlo(tmp_path / "model.hlo")
    np.save(tmp_path / "images.npy", images)
    program = """
import sys, jax, numpy as np
call = jax.export.deserialize(bytearray(open("model.hlo", "rb").read())).call
x = np.load("images.npy")
np.save("logits.npy", np.concatenate([call(x[:1]), call(x[1:])]))
assert "cait_jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "logits.npy"), model(images), 1e-5)


@pytest.mark.parametrize("grid", [2, 5, 8])
def test_positions_are_resized_as_in_pytorch(grid):
    recorded, model = np.load(FIXTURES / "bicubic.npz"), random_model(width=4, heads=2)
    model.params["embedding"]["positions"] = recorded["3"]
    adapted = model.adapt(image_size=4 * grid)
    assert_close(adapted.params["embedding"]["positions"], recorded[str(grid)], 1e-5)
    assert adapted.preprocessing.image_size == 4 * grid
