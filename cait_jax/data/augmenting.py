"""The host's part of the recipe: crop, flip and RandAugment."""

import dataclasses
import math
from random import Random

import cv2
from PIL import Image

from cait_jax.data.boxes import CROP_ASPECT, crop_box
from cait_jax.data.config import Augmentation
from cait_jax.data.decoding import ImageSource, decode
from cait_jax.data.preprocessing import Preprocessing
from cait_jax.data.randaugment import Pixels, randaugment
from cait_jax.data.resizing import resize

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
        size, settings = self.preprocessing.image_size, self.augmentation
        if isinstance(decoded, Image.Image):
            box = crop_box(rng, *decoded.size, settings.min_crop_area)
            image = resize(decoded.crop(box), size, self.preprocessing.interpolation)
        elif size <= SMALL and settings.crop_padding:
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


def stop_opencv_threads() -> None:
    """Images are already augmented side by side, and OpenCV's own threads spin between calls.

    This is never undone: changing the number while any thread is inside OpenCV can crash it.
    """
    if cv2.getNumThreads() > 1:
        cv2.setNumThreads(1)


def _pad_and_crop(image: Pixels, rng: Random, padding: int) -> Pixels:
    padded = cv2.copyMakeBorder(image, padding, padding, padding, padding, cv2.BORDER_CONSTANT)
    top, left = divmod(rng.randrange((2 * padding + 1) ** 2), 2 * padding + 1)
    return padded[top : top + len(image), left : left + len(image)]
