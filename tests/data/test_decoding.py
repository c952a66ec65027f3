import errno
import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from cait_jax.data import decoding
from cait_jax.data.decoding import BrokenImageError, decode
from cait_jax.errors import CaitError


def encoded(image, kind, **options):
    file = io.BytesIO()
    if kind == "HEIF":
        pillow_heif.encode(image.mode, image.size, image.tobytes(), file, **options)
    else:
        image.save(file, kind, **options)
    return file.getvalue()


def distance(first, second):
    assert (first.mode, first.size) == ("RGB", second.size)
    return np.abs(np.asarray(first, int) - np.asarray(second.convert("RGB"), int)).mean()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *[(kind, "RGB") for kind in ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "PPM", "HEIF")],
        *[("JPEG", "CMYK"), ("TIFF", "CMYK"), ("JPEG2000", "RGB"), ("PNG", "RGBA")],
    ],
)
def test_content_decides_not_the_name(picture, tmp_path, kind, mode):
    path = tmp_path / "photo.JpG"
    path.write_bytes(encoded(picture().convert(mode), kind, quality=95))
    assert distance(decode(path), picture()) < 4


@pytest.mark.parametrize("mode", ["L", "1", "P"])
def test_grey_and_palette_images(picture, mode):
    image = picture().convert(mode)
    assert distance(decode(encoded(image, "PNG")), image) == 0


@pytest.mark.parametrize(("kind", "dtype"), [("PNG", "<u2"), ("TIFF", ">u2"), ("PPM", "<u2")])
def test_16_bits_are_scaled_not_clipped(picture, kind, dtype):
    grey = picture().convert("L")
    deep = Image.fromarray((np.asarray(grey, int) * 257).astype(dtype))
    assert distance(decode(encoded(deep, kind)), grey) == 0


@pytest.mark.parametrize("white", [1, 255])
def test_floating_point_tiff(picture, white):
    grey = picture().convert("L")
    floats = Image.fromarray(np.asarray(grey, np.float32) / 255 * white)
    assert distance(decode(encoded(floats, "TIFF")), grey) == 0


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "TIFF", "MPO"])
def test_only_the_first_frame_counts(picture, kind):
    first = picture().quantize().convert("RGB")
    file = encoded(first, kind, save_all=True, append_images=[picture(seed=1)], quality=95)
    assert distance(decode(file), first) < 4


@pytest.mark.parametrize(
    ("mode", "colour", "options", "expected"),
    [
        ("RGBA", (0, 100, 200, 0), {}, (255, 255, 255)),
        ("RGBA", (0, 55, 255, 51), {}, (204, 215, 255)),
        ("LA", (0, 51), {}, (204, 204, 204)),
        ("P", 0, {"transparency": 0}, (255, 255, 255)),
        ("RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("I;16", 300, {"transparency": 300}, (255, 255, 255)),
    ],
)
def test_transparency_lies_over_white(mode, colour, options, expected):
    file = encoded(Image.new(mode, (4, 4), colour), "PNG", **options)
    assert decode(file).getpixel((0, 0)) == expected


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_are_turned_upright_once(picture, kind, orientation):
    stored = picture()
    stored.getexif()[0x0112] = orientation
    file = encoded(stored, kind, exif=stored.getexif().tobytes(), quality=95)
    assert distance(decode(file), ImageOps.exif_transpose(stored)) < 4


def test_exif_can_be_ignored_and_may_be_damaged(picture):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert distance(decode(encoded(picture(), "JPEG", exif=exif), exif=False), picture()) < 4
    assert distance(decode(encoded(picture(), "PNG", exif=b"Exif\0\0nonsense")), picture()) == 0


@pytest.mark.parametrize("content", ["empty", "page", "truncated", "missing"])
def test_a_broken_file_is_named(picture, tmp_path, content):
    whole = encoded(picture(), "JPEG")
    contents = {"empty": b"", "page": b"<html>404</html>", "truncated": whole[: len(whole) - 200]}
    if content in contents:
        (tmp_path / "bad.jpg").write_bytes(contents[content])
    with pytest.raises(BrokenImageError, match=r"bad\.jpg"):
        decode(tmp_path / "bad.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 60_000])
def test_an_oversized_image_is_refused_from_its_header(picture, side):
    file = encoded(picture(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    file = file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
    with pytest.raises(BrokenImageError, match="limit"):
        decode(file)


def test_failing_storage_is_not_blamed_on_the_image(monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(decoding, "open", fail, raising=False)
    with pytest.raises(OSError, match="Input/output"):
        decode("photo.jpg")


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(["JPEG", "PNG", "GIF", "WEBP"]), st.integers(0), st.binary(max_size=4))
def test_damage_gives_an_image_or_a_clear_error(picture, kind, place, noise):
    file = encoded(picture(24, 16), kind)
    place = 12 + place % (len(file) - 12)
    try:
        assert decode(file[:place] + noise + file[place + 2 :]).mode == "RGB"
    except BrokenImageError as error:
        assert error.reason


@pytest.mark.parametrize(
    "source", [np.zeros((4, 4, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 4), np.uint8), 7]
)
def test_what_is_not_an_image_is_refused(source):
    with pytest.raises(CaitError, match=r"uint8|Expected a path"):
        decode(source)


def test_a_large_jpeg_shrinks_only_as_far_as_allowed(picture):
    file = encoded(picture(1600, 1200), "JPEG")
    assert decode(file, min_side=300).size == (400, 300)
    assert decode(file, min_side=301).size == (800, 600)
    assert decode(file).size == (1600, 1200)
