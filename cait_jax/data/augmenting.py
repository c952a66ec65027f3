"""The host's part of the recipe: crop, flip and RandAugment."""

import dataclasses
import math
from random import Random

import cv2
import numpy as np
import pic_scale
from PIL import Image

from cait_jax.data.boxes import CROP_ASPECT, crop_box
from cait_jax.data.config import Augmentation
from cait_jax.data.decoding import ImageSource, decode
from cait_jax.data.preprocessing import Preprocessing
from cait_jax.data.randaugment import Pixels, randaugment

SMALL = 32  # up to this size, images are shifted rather than cropped and resized


@dataclasses.dataclass(frozen=True)
class Augmenter:
    """Two stages, so that the copies of an image share the first."""

    preprocessing: Preprocessing
    augmentation: Augmentation

    def decode(self, source: ImageSource) -> Image.Image | Pixels:
        size, min_area = self.preprocessing.image_size, self.augmentation.min_crop_area
        if size <= SMALL or min_area == 1:
            return self.preprocessing.crop(source)
        # A large photo may be shrunk as long as even its smallest crop needs no enlarging.
        min_side = math.ceil(size * math.sqrt(CROP_ASPECT / min_area)) if min_area else None
        return decode(source, exif=self.preprocessing.exif, min_side=min_side)

    def augment(self, decoded: Image.Image | Pixels, rng: Random) -> Pixels:
        settings = self.augmentation
        if isinstance(decoded, Image.Image):
            image = self._resized_crop(decoded, rng)
        elif self.preprocessing.image_size <= SMALL and settings.crop_padding:
            image = _pad_and_crop(decoded, rng, settings.crop_padding)
        else:
            image = decoded
        if settings.flip and rng.random() < 0.5:
            image = cv2.flip(image, 1)
        if settings.randaugment_ops:
            image = randaugment(
                image,
                rng,
                ops=settings.randaugment_ops,
                magnitude=settings.randaugment_magnitude,
                fill=[round(255 * channel) for channel in self.preprocessing.mean],
            )
        return image

    def _resized_crop(self, image: Image.Image, rng: Random) -> Pixels:
        size = self.preprocessing.image_size
        box = crop_box(rng, *image.size, self.augmentation.min_crop_area)
        # Pillow's antialiased filters, vectorised. OpenCV's would alias, and sharpen as well.
        resampling = getattr(pic_scale.Resampling, self.preprocessing.interpolation.upper())
        return np.asarray(pic_scale.resize(image.crop(box), (size, size), resampling))


def _pad_and_crop(image: Pixels, rng: Random, padding: int) -> Pixels:
    padded = cv2.copyMakeBorder(image, padding, padding, padding, padding, cv2.BORDER_CONSTANT)
    top, left = divmod(rng.randrange((2 * padding + 1) ** 2), 2 * padding + 1)
    return padded[top : top + len(image), left : left + len(image)]
