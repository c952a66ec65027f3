"""Pillow's antialiased resize at three times its speed, for training crops.

OpenCV's filters would be as quick, but they alias and sharpen, which changes the recipe.
"""

import numpy as np
from jaxtyping import UInt8
from PIL import Image

try:
    import cykooz_resizer as simd
except ModuleNotFoundError:  # It has no wheels for Linux on ARM.
    simd = None  # type: ignore[assignment]


def resize(image: Image.Image, size: int, interpolation: str) -> UInt8[np.ndarray, "size size 3"]:
    """An RGB image as a square. The two ways differ only in how they round."""
    if simd is None or interpolation != "bicubic":
        return np.asarray(image.resize((size, size), Image.Resampling[interpolation.upper()]))
    source = simd.ImageData(*image.size, simd.PixelType.U8x3, image.tobytes())
    square = simd.ImageData(size, size, simd.PixelType.U8x3)
    bicubic = simd.ResizeAlg.convolution(simd.FilterType.catmull_rom)
    simd.Resizer().resize(source, square, simd.ResizeOptions(bicubic))
    return np.frombuffer(square.get_buffer(), np.uint8).reshape(size, size, 3)
