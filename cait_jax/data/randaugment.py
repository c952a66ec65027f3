"""timm's RandAugment, `rand-mstd0.5-inc1`: Pillow's results, computed with OpenCV for speed."""

import math
from collections.abc import Callable, Sequence
from random import Random
from typing import TypeAlias

import cv2
import numpy as np
from jaxtyping import Real, UInt8

Pixels: TypeAlias = UInt8[np.ndarray, "height width 3"]
Colour: TypeAlias = Sequence[int]

_LEVELS = np.arange(256)
_ROUND_DOWN = -0.499  # OpenCV rounds to the nearest level, Pillow truncates.
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13

# Each takes an image, a strength u in [-1, 1] whose sign is a fair coin, and a colour for gaps.
OPS: dict[str, Callable[[Pixels, float, Colour], Pixels]] = {
    "AutoContrast": lambda x, u, fill: _per_channel(x, _stretched),
    "Equalize": lambda x, u, fill: _per_channel(x, _equalized),
    "Invert": lambda x, u, fill: ~x,
    "Posterize": lambda x, u, fill: x & (0xF0 << int(4 * abs(u)) & 0xFF),
    "Solarize": lambda x, u, fill: _look_up(
        x, np.where(_LEVELS + int(256 * abs(u)) < 256, _LEVELS, 255 - _LEVELS)
    ),
    "SolarizeAdd": lambda x, u, fill: _look_up(x, _LEVELS + int(110 * abs(u)) * (_LEVELS < 128)),
    "Color": lambda x, u, fill: _enhance(x, cv2.cvtColor(_grey(x), cv2.COLOR_GRAY2RGB), u),
    "Contrast": lambda x, u, fill: _enhance_from_level(x, int(cv2.mean(_grey(x))[0] + 0.5), u),
    "Brightness": lambda x, u, fill: _enhance_from_level(x, 0, u),
    "Sharpness": lambda x, u, fill: _enhance(x, _smoothed(x), u),
    "Rotate": lambda x, u, fill: _warp(x, _rotation(x, 30 * u), fill),
    "ShearX": lambda x, u, fill: _warp(x, np.array([[1, 0.3 * u, 0], [0, 1, 0]]), fill),
    "ShearY": lambda x, u, fill: _warp(x, np.array([[1, 0, 0], [0.3 * u, 1, 0]]), fill),
    "TranslateX": lambda x, u, fill: _translate(x, 0.45 * u, 1, fill),
    "TranslateY": lambda x, u, fill: _translate(x, 0.45 * u, 0, fill),
}


def randaugment(image: Pixels, rng: Random, *, ops: int, magnitude: float, fill: Colour) -> Pixels:
    """Draws `ops` operations and applies each with probability one half."""
    for op in rng.choices(list(OPS.values()), k=ops):
        if rng.random() < 0.5:
            strength = min(max(rng.gauss(magnitude, 0.5), 0), 10) / 10
            image = op(image, rng.choice((-strength, strength)), fill)
    return image


def _look_up(image: Pixels, table: Real[np.ndarray, "256 ..."]) -> Pixels:
    return cv2.LUT(image, table.clip(0, 255).astype(np.uint8).reshape(256, 1, -1))


def _per_channel(image: Pixels, table: Callable[[np.ndarray], np.ndarray]) -> Pixels:
    """Maps each channel through a table made from its histogram, unless it has one level only."""
    histograms = [cv2.calcHist([image], [c], None, [256], [0, 256]).ravel() for c in range(3)]
    tables = [table(h.astype(int)) if np.count_nonzero(h) > 1 else _LEVELS for h in histograms]
    return _look_up(image, np.stack(tables, axis=-1))


def _stretched(histogram: Real[np.ndarray, "256"]) -> Real[np.ndarray, "256"]:
    low, high = histogram.nonzero()[0][[0, -1]]
    scale = 255 / (high - low)
    return _LEVELS * scale - low * scale


def _equalized(histogram: Real[np.ndarray, "256"]) -> Real[np.ndarray, "256"]:
    step = (histogram.sum() - histogram[histogram > 0][-1]) // 255
    return (histogram.cumsum() - histogram + step // 2) // step if step else _LEVELS


def _grey(image: Pixels) -> UInt8[np.ndarray, "height width"]:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def _smoothed(image: Pixels) -> Pixels:
    smooth = image.copy()  # Pillow leaves the outermost pixels alone.
    smooth[1:-1, 1:-1] = cv2.filter2D(image, -1, _SMOOTH)[1:-1, 1:-1]
    return smooth


def _enhance(image: Pixels, plain: Pixels, u: float) -> Pixels:
    """Moves away from a plain version of the image, or towards it."""
    return cv2.addWeighted(image, 1 + 0.9 * u, plain, -0.9 * u, _ROUND_DOWN)


def _enhance_from_level(image: Pixels, level: int, u: float) -> Pixels:
    return _look_up(image, level + (1 + 0.9 * u) * (_LEVELS - level))


def _rotation(image: Pixels, degrees: float) -> Real[np.ndarray, "2 3"]:
    return cv2.getRotationMatrix2D((image.shape[1] / 2, image.shape[0] / 2), -degrees, 1)


def _warp(image: Pixels, to_source: Real[np.ndarray, "2 3"], fill: Colour) -> Pixels:
    """Pillow's bicubic affine transform, whose edge against the fill colour is hard."""
    height, width, _ = image.shape
    # Pillow counts from the corner of the first pixel, OpenCV from its centre.
    to_source[:, 2] += (to_source[:, 0] + to_source[:, 1] - 1) / 2
    size, inverse = (width, height), cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(
        image, to_source, size, flags=cv2.INTER_CUBIC | inverse, borderMode=cv2.BORDER_REPLICATE
    )
    blank = np.zeros((height, width), np.uint8)
    gaps = cv2.warpAffine(
        blank, to_source, size, flags=cv2.INTER_NEAREST | inverse, borderValue=(1,)
    )
    backdrop = cv2.repeat(np.array([[fill]], np.uint8), height, width)
    return cv2.copyTo(backdrop, gaps, warped)


def _translate(image: Pixels, share: float, axis: int, fill: Colour) -> Pixels:
    """Every pixel moves by the same fraction, so one short filter replaces a costly warp."""
    length = image.shape[axis]
    shift = share * length
    whole = math.floor(shift + 0.5)
    # Pillow's cubic for transforms (a = -1), at the five pixels around the source position.
    distance = abs(np.arange(-2, 3) - (shift - whole)).clip(max=2)
    taps = np.where(
        distance < 1, distance**3 - 2 * distance**2 + 1, (1 - distance) * (2 - distance) ** 2
    )
    moved = cv2.filter2D(
        image,
        -1,
        np.expand_dims(taps, 1 - axis),
        delta=_ROUND_DOWN,
        borderType=cv2.BORDER_REPLICATE,
    )
    before, after = max(-whole, 0), max(whole, 0)
    if axis == 0:
        kept, border = moved[after : length - before], (before, after, 0, 0)
    else:
        kept, border = moved[:, after : length - before], (0, 0, before, after)
    return cv2.copyMakeBorder(kept, *border, cv2.BORDER_CONSTANT, value=fill)
