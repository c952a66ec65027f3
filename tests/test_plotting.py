import numpy as np
from PIL import Image

import cait_jax as cait
from tests.helpers import random_images, random_model


def test_attention_lies_over_the_crop_and_names_stay_text(tmp_path):
    model = random_model((r"$\nonsense{$", r"$\nonsense}$"))
    image = np.random.default_rng(0).integers(0, 256, (30, 50, 3), np.uint8)
    figure = cait.plot_attention(model, image, tmp_path / "attention.png")
    assert Image.open(tmp_path / "attention.png").width > 500
    under, over = figure.axes[-1].images
    assert under.get_extent() == over.get_extent()
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), model.crop(image))
    maps = model.attention_maps(model.preprocess(image)[None])
    np.testing.assert_array_equal(over.get_array(), maps[0, -1, -1])


def test_curves_and_diagnostics_draw_their_data():
    rows = [{"step": 1, "train/loss": 2.0}, {"step": 2, "train/loss": None, "eval/top1": 0.5}]
    figure = cait.plot_history(rows)
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 2]]
    assert figure._repr_png_().startswith(b"\x89PNG")

    model = random_model()
    found = model.diagnostics(random_images())
    ratios = cait.plot_branch_ratios(model, random_images()).axes[0].lines[1]
    np.testing.assert_array_equal(ratios.get_ydata(), found["branch_ratio"][:, 1])
    sizes = cait.plot_layerscale(model).axes[0].lines[0]
    np.testing.assert_array_equal(sizes.get_ydata(), found["gamma_abs_mean"][:, 0])
