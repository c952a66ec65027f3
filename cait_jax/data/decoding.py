"""The one decoder: any ordinary image file becomes upright 8-bit RGB."""

import contextlib
import errno
import io
import os
from typing import BinaryIO, TypeAlias

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from cait_jax.errors import CaitError

ImageSource: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

MAX_PIXELS = 128_000_000

# Pillow opens more than these, but one such format (EPS) runs a program and others are not photos.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# The machine's trouble, not the file's: skipping the image would make a run depend on luck.
_PASSING_ERRORS = (
    errno.EIO,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
    errno.ESTALE,
    errno.ETIMEDOUT,
)


class BrokenImageError(CaitError):
    """An image that cannot be used."""

    def __init__(self, source: ImageSource, reason: str) -> None:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
        super().__init__(f"Cannot use {name}: {reason}.")
        self.reason = reason


def decode(source: ImageSource, *, exif: bool = True, min_side: int | None = None) -> Image.Image:
    """The first frame of an image as RGB, with transparent parts white.

    With `min_side`, a JPEG is shrunk while it is decoded, as long as both sides stay that long.
    """
    if isinstance(source, np.ndarray):
        return _to_rgb(_from_array(source))
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        raise CaitError(f"Expected a path, bytes, a PIL image or an array, not {type(source)}.")
    try:
        if isinstance(source, Image.Image):
            return _load(source, exif)
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            return _load(_identify(file), exif, min_side)
    except MemoryError:
        raise
    except Exception as error:  # Damaged files raise nearly every type there is.
        if getattr(error, "errno", None) in _PASSING_ERRORS:
            raise
        reason = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise BrokenImageError(source, reason) from error


def looks_like_image(path: str) -> bool:
    """Whether a file starts as an image does, whatever its name."""
    try:
        with open(path, "rb") as file:
            _identify(file)
    except Exception:
        return False
    return True


def _identify(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        file.seek(0)
        header = file.read(12)
    if header[8:] not in _HEIF_BRANDS:
        raise ValueError("not an image in a known format" if header else "the file is empty")
    # Used directly, because registering the plugin would change Pillow for the whole process.
    from pillow_heif import HeifImageFile

    file.seek(0)
    return HeifImageFile(file)


def _load(image: Image.Image, exif: bool, min_side: int | None = None) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"it has {image.width} x {image.height} pixels (limit {MAX_PIXELS:,})")
    if min_side:
        image.draft(None, (min_side, min_side))
    image.load()
    turn = None
    if exif:
        with contextlib.suppress(Exception):  # Damaged metadata does not spoil the picture.
            turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    image = _to_rgb(image)
    return image if turn is None else image.transpose(turn)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these rather than scale them.
        levels = np.array(image, np.float32)
        white = 65535 if image.mode != "F" else 1 if levels.max() <= 1 else 255
        if "transparency" in image.info:
            levels[levels == image.info["transparency"]] = white
        image = Image.fromarray((levels * 255 / white).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_array(array: np.ndarray) -> Image.Image:
    pixels = array[..., 0] if array.shape[2:] == (1,) else array
    shaped = pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,))
    if array.dtype != np.uint8 or not shaped or not array.size:
        raise BrokenImageError(
            array,
            "an array must be uint8, shaped [height, width] or [height, width, 1, 3 or 4], "
            f"not {array.dtype} {list(array.shape)}",
        )
    return Image.fromarray(pixels)
