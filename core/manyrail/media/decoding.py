"""Decodes an image to the upright RGB pixels that a viewer would show."""

import contextlib
import io
import threading

import numpy as np
from PIL import ExifTags, Image

from manyrail.sdk.errors import RequestError

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")  # JPEG's reader also opens MPO
_MAX_EDGE = 65_535  # resizing takes memory for each row and column, however thin the image
_MAX_JPEG_SCANS = 500  # encoders write about ten, and each is a pass over the whole image
_START_OF_SCAN = b"\xff\xda"
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow reads a file on first use, and a program may give one image to requests in many threads.
_SHARED_IMAGE_LOCK = threading.Lock()


def open_image(image: bytes | Image.Image, max_pixels: int) -> Image.Image:
    """Reads a file's header, and checks the image's size. Nothing is decoded yet."""
    if isinstance(image, bytes):
        image = _read_header(image, max_pixels)
    size = f"the image has {image.width} x {image.height} pixels"
    if image.width * image.height > max_pixels:
        raise RequestError(f"{size}, but the limit is {max_pixels} (max_image_pixels)")
    if min(image.size) < 1 or max(image.size) > _MAX_EDGE:
        raise RequestError(f"{size}, but each side must have 1 to {_MAX_EDGE}")
    return image


def decode_image(source: bytes | Image.Image, max_pixels: int) -> Image.Image:
    """Returns the pixels in RGB, turned as EXIF says, with white behind any transparency."""
    image = open_image(source, max_pixels)
    if image.mode in ("I", "F"):
        raise RequestError(f"an image of mode {image.mode} has no set range; convert it to RGB")
    try:
        with _SHARED_IMAGE_LOCK if image is source else contextlib.nullcontext():
            image.load()
            transpose = _read_transpose(image)
        rgb = _to_rgb(image)
    except Exception:  # Pillow's decoders raise errors of many types
        raise RequestError("the image is broken or cut short") from None
    return rgb if transpose is None else rgb.transpose(transpose)


def _read_header(data: bytes, max_pixels: int) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(f"the image has over {max_pixels} pixels (max_image_pixels)") from None
    except Exception:
        raise RequestError("the file is broken, or is not a JPEG, PNG, WebP or GIF") from None
    if image.info.get("progressive") and data.count(_START_OF_SCAN) > _MAX_JPEG_SCANS:
        raise RequestError(f"the JPEG has more than {_MAX_JPEG_SCANS} scans")
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.mode == "La":  # premultiplied, which Pillow converts to nothing else
        image = image.convert("LA")
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(rgba, mask=rgba)
    return white


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit grey. Pillow's own conversion clips it, which leaves nearly all white."""
    levels = np.rint(np.arange(1 << 16) / 257).astype(np.uint8)
    if isinstance(transparent := image.info.get("transparency"), int):
        levels[transparent] = 255
    return Image.fromarray(levels[np.asarray(image)])


def _read_transpose(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show an image whose metadata is broken
        return None
