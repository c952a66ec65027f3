"""Each operation against Pillow, called the way timm calls it."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from cait_jax.data.randaugment import OPS

FILL = (124, 116, 104)
WARP = {"resample": Image.Resampling.BICUBIC, "fillcolor": FILL}


def affine(image, *matrix):
    return image.transform(image.size, Image.Transform.AFFINE, matrix, **WARP)


def posterize(image, bits):
    return ImageOps.posterize(image, bits) if bits else Image.new("RGB", image.size)


# Each with the largest difference allowed, in grey levels.
PILLOW = {
    "AutoContrast": (0, lambda x, u: ImageOps.autocontrast(x)),
    "Equalize": (0, lambda x, u: ImageOps.equalize(x)),
    "Invert": (0, lambda x, u: ImageOps.invert(x)),
    "Posterize": (0, lambda x, u: posterize(x, 4 - int(4 * abs(u)))),
    "Solarize": (0, lambda x, u: ImageOps.solarize(x, 256 - int(256 * abs(u)))),
    "SolarizeAdd": (0, lambda x, u: x.point(lambda v: v + int(110 * abs(u)) * (v < 128))),
    "Color": (1, lambda x, u: ImageEnhance.Color(x).enhance(1 + 0.9 * u)),
    "Contrast": (1, lambda x, u: ImageEnhance.Contrast(x).enhance(1 + 0.9 * u)),
    "Brightness": (1, lambda x, u: ImageEnhance.Brightness(x).enhance(1 + 0.9 * u)),
    "Sharpness": (1, lambda x, u: ImageEnhance.Sharpness(x).enhance(1 + 0.9 * u)),
    "TranslateX": (1, lambda x, u: affine(x, 1, 0, 0.45 * u * x.width, 0, 1, 0)),
    "TranslateY": (1, lambda x, u: affine(x, 1, 0, 0, 0, 1, 0.45 * u * x.height)),
}
# OpenCV's cubic (a = -0.75) is not quite Pillow's (a = -1).
PILLOW_WARPS = {
    "Rotate": lambda x, u: x.rotate(30 * u, **WARP),
    "ShearX": lambda x, u: affine(x, 1, 0.3 * u, 0, 0, 1, 0),
    "ShearY": lambda x, u: affine(x, 1, 0, 0, 0.3 * u, 1, 0),
}
STRENGTHS = [-1.0, -0.913, -0.377, 0.0, 0.241, 0.887, 1.0]


def differences(name, reference, image, u):
    ours = OPS[name](np.asarray(image), u, FILL)
    assert (ours.dtype, ours.shape) == (np.uint8, (image.height, image.width, 3))
    return np.abs(ours - np.asarray(reference(image, u), int))


def test_there_are_fifteen():
    assert sorted(OPS) == sorted(PILLOW | PILLOW_WARPS)


@pytest.mark.parametrize("name", PILLOW)
def test_op_matches_pillow(picture, name):
    allowed, reference = PILLOW[name]
    flat, two_levels = Image.new("RGB", (8, 8), (9, 200, 0)), picture().convert("1").convert("RGB")
    for image in (picture(), picture(67, 91, detail=67), picture(3, 3), flat, two_levels):
        for u in STRENGTHS:
            assert differences(name, reference, image, u).max() <= allowed


@pytest.mark.parametrize("name", PILLOW_WARPS)
def test_warp_matches_pillow(picture, name):
    for image in (picture(224, 224, detail=28), picture(67, 91, detail=10)):
        for u in STRENGTHS:
            difference = differences(name, PILLOW_WARPS[name], image, u)
            assert difference.mean() < 1
            assert (difference > 4).mean() < 0.001  # ties on the edge of the fill
