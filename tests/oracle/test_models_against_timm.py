"""Checks that need timm, and one that needs the Hub: make oracle"""

import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

import cait_jax as cait
from cait_jax.training.teacher import load_teacher
from tests.fixtures.record_timm import randomise
from tests.helpers import assert_close, random_images, random_model

DEIT = "timm/deit_tiny_patch16_224.fb_in1k"


def timm_logits(model, images):
    with torch.no_grad():
        return model.eval()(torch.from_numpy(images).permute(0, 3, 1, 2)).numpy()


def saved_by_timm(name, folder):
    torch.manual_seed(0)
    model = randomise(timm.create_model(name))
    save_for_hf(model, folder, safe_serialization=True)
    return model, random_images(1, model.pretrained_cfg["input_size"][-1])


@pytest.mark.parametrize(
    "name",
    [*timm.list_models("cait*"), "deit_tiny_distilled_patch16_224", "vit_small_patch32_224"],
)
def test_published_architectures_load_and_round_trip(name, tmp_path):
    theirs, images = saved_by_timm(name, tmp_path / "hub")
    ours = cait.load(tmp_path / "hub", precision="float32")
    assert_close(ours(images), timm_logits(theirs, images), 1e-4)
    assert ours.preprocessing.mean == theirs.pretrained_cfg["mean"]
    assert ours.preprocessing.crop_ratio == theirs.pretrained_cfg["crop_pct"]

    ours.export_timm(tmp_path / "out")
    again = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True)
    assert again.state_dict().keys() == theirs.state_dict().keys()
    for key, tensor in again.state_dict().items():
        assert torch.equal(tensor, theirs.state_dict()[key]), key
    for file in tmp_path.glob("*/*.safetensors"):
        file.unlink()


@pytest.mark.parametrize(
    "settings",
    [
        {"mlp_ratio": 2.0, "class_attention_depth": 3},
        {"class_token": "insert", "talking_heads": False, "residual": "none"},
    ],
)
def test_timm_opens_our_own_sizes(settings, tmp_path):
    ours = random_model(("cat", "dog"), **settings)
    ours.export_timm(tmp_path)
    theirs = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    assert_close(ours(random_images()), timm_logits(theirs, random_images()), 1e-4)
    assert theirs.pretrained_cfg["label_names"] == ["cat", "dog"]


def test_original_pth(tmp_path):
    theirs, images = saved_by_timm("cait_xxs24_224", tmp_path / "hub")
    tensors = {f"module.{key}": value for key, value in theirs.state_dict().items()}
    torch.save({"model": tensors}, tmp_path / "XXS24_224.pth")
    ours = cait.load(tmp_path / "XXS24_224.pth", precision="float32")
    assert_close(ours(images), timm_logits(theirs, images), 1e-4)


def test_regnety_16gf(tmp_path):
    theirs, images = saved_by_timm("regnety_160.deit_in1k", tmp_path)
    teacher, params = load_teacher(tmp_path, cait.data.imagenet_class_names(), "float32")
    ours = teacher.logits(params, images, teacher.preprocessing)
    assert_close(ours, timm_logits(theirs, images), 1e-4)


@pytest.mark.skipif("CAIT_PHOTOS" not in os.environ, reason="set CAIT_PHOTOS to a folder of photos")
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_published_deit_predicts_as_in_timm(precision):
    photos = sorted(Path(os.environ["CAIT_PHOTOS"]).iterdir())
    theirs, ours = (
        timm.create_model(f"hf-hub:{DEIT}", pretrained=True),
        cait.load(DEIT, precision=precision),
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    images = torch.stack([transform(Image.open(photo).convert("RGB")) for photo in photos])
    expected = timm_logits(theirs, images.permute(0, 2, 3, 1).numpy()).argmax(-1)
    names = [best.name for (best,) in ours.predict(photos, top_k=1)]
    agreed = np.sum(np.array(ours.class_names)[expected] == names)
    print(f"{agreed} of {len(photos)} agree in {precision}")
    assert agreed >= 0.995 * len(photos)
