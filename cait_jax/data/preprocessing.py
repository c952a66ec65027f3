"""The evaluation transform and the normalisation that belong to a model."""

import dataclasses
import math
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from cait_jax.data.decoding import MAX_PIXELS, BrokenImageError, ImageSource, decode
from cait_jax.errors import CaitError

if TYPE_CHECKING:
    import jax

AnyArray = TypeVar("AnyArray", np.ndarray, "jax.Array")

_INTERPOLATIONS = ("bicubic", "bilinear", "lanczos", "nearest")


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a model's input."""

    image_size: int
    crop_ratio: float = 1.0
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bicubic"
    exif: bool = True

    def __post_init__(self) -> None:
        # JSON gives lists, which could be neither hashed nor compared with the tuples saved.
        object.__setattr__(self, "mean", tuple(self.mean))
        object.__setattr__(self, "std", tuple(self.std))
        if self.image_size < 1:
            raise CaitError(f"The image size must be at least 1, not {self.image_size}.")
        if not 0 < self.crop_ratio <= 1:
            raise CaitError(f"The crop ratio must be above 0 and at most 1, not {self.crop_ratio}.")
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise CaitError(
                f"Mean and std need three values each, std positive, not {self.mean}, {self.std}."
            )
        if self.interpolation not in _INTERPOLATIONS:
            raise CaitError(
                f"Unknown interpolation {self.interpolation!r}. Use {', '.join(_INTERPOLATIONS)}."
            )

    def crop(self, image: ImageSource) -> UInt8[np.ndarray, "size size 3"]:
        """Resizes the short side and takes the centre, pixel for pixel as timm does."""
        size = self.image_size
        short = math.floor(size / self.crop_ratio)
        if (
            isinstance(image, np.ndarray)
            and (image.dtype, image.shape) == (np.uint8, (size, size, 3))
            and short == size
        ):
            return image

        picture = decode(image, exif=self.exif)
        width, height = (int(short * side / min(picture.size)) for side in picture.size)
        if width * height > MAX_PIXELS:
            raise BrokenImageError(image, f"{picture.width} x {picture.height} pixels is too thin")
        picture = picture.resize((width, height), Image.Resampling[self.interpolation.upper()])
        left, top = round((width - size) / 2), round((height - size) / 2)
        return np.asarray(picture.crop((left, top, left + size, top + size)))

    def normalize(self, images: AnyArray) -> AnyArray:
        """uint8 `[..., 3]` to float32 with the model's mean and std."""
        shape = (1,) * (images.ndim - 1) + (3,)
        mean, std = (np.array(x, np.float32).reshape(shape) for x in (self.mean, self.std))
        return (images.astype(np.float32) / 255 - mean) / std
