"""The recipe's three random rectangles, drawn as timm draws them."""

import math
from random import Random
from typing import NamedTuple

CROP_ASPECT = 4 / 3


class Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


NO_BOX = Box(0, 0, 0, 0)


def crop_box(rng: Random, width: int, height: int, min_area: float) -> Box:
    """The part of an image that a random resized crop keeps."""
    for _ in range(10):
        w, h = _draw_sides(rng, width * height * rng.uniform(min_area, 1), CROP_ASPECT)
        if 0 < w <= width and 0 < h <= height:
            return _place(rng, w, h, width, height)
    w, h = min(width, round(height * CROP_ASPECT)), min(height, round(width * CROP_ASPECT))
    left, top = (width - w) // 2, (height - h) // 2
    return Box(left, top, left + w, top + h)


def erase_box(rng: Random, size: int) -> Box:
    """The part that random erasing fills with noise."""
    for _ in range(10):
        w, h = _draw_sides(rng, size * size * rng.uniform(0.02, 1 / 3), 1 / 0.3)
        if w < size and h < size:
            return _place(rng, w, h, size, size)
    return NO_BOX


def cutmix_box(rng: Random, size: int, area: float) -> Box:
    """A square of about that share of the image around a random centre, cut off at the edges."""
    side = int(size * math.sqrt(area))
    left, top = rng.randrange(size) - side // 2, rng.randrange(size) - side // 2
    return Box(max(left, 0), max(top, 0), min(left + side, size), min(top + side, size))


def _draw_sides(rng: Random, area: float, max_aspect: float) -> tuple[int, int]:
    aspect = max_aspect ** rng.uniform(-1, 1)
    return round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))


def _place(rng: Random, w: int, h: int, width: int, height: int) -> Box:
    left, top = rng.randint(0, width - w), rng.randint(0, height - h)
    return Box(left, top, left + w, top + h)
