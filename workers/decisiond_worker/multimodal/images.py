"""Decodes images to RGB, applying the EXIF orientation and compositing transparency onto white."""

import io
import struct
import warnings

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from decisiond_worker.multimodal.errors import CorruptMediaError, InvalidMediaError

MAX_MEGAPIXELS = 64
MAX_ASPECT_RATIO = 100

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_SIZE_REMEDY = f"the limit is {MAX_MEGAPIXELS} megapixels; scale it down"
# ImageOps.exif_transpose also rewrites the metadata, and fails on tags that some cameras get wrong.
_TRANSPOSE_BY_ORIENTATION: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_GRAY_SCALE_FACTORS = {"L;2": 85, "L;4": 17}

# Pillow warns about unusual metadata and large sizes in client images, which the operator cannot act on.
warnings.filterwarnings("ignore", module=r"PIL\.")


def decode_image(data: bytes) -> NDArray[np.uint8]:
    """Return a contiguous `[height, width, 3]` array."""
    try:
        image = _open_and_validate(data)
        rgb = _flatten_alpha(_convert_to_8_bit(image))
        transpose = _get_exif_transpose(image)
        return np.array(rgb if transpose is None else rgb.transpose(transpose), np.uint8)
    except InvalidMediaError:
        raise
    except Image.DecompressionBombError:
        raise InvalidMediaError(f"The image is too large: {_SIZE_REMEDY}") from None
    except UnidentifiedImageError:
        raise InvalidMediaError(
            "The image is empty, corrupt or of another format; send JPEG, PNG, WebP, GIF or BMP"
        ) from None
    # Pillow's parsers raise many kinds of error on bad bytes, with no common base.
    except Exception as error:
        raise CorruptMediaError("image") from error


def _open_and_validate(data: bytes) -> ImageFile.ImageFile:
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    width, height = image.size
    if width * height > MAX_MEGAPIXELS * 10**6:
        raise InvalidMediaError(f"The image is {width} x {height} pixels, and {_SIZE_REMEDY}")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidMediaError(
            f"The image is {width} x {height} pixels, and one side may be {MAX_ASPECT_RATIO} times the other at most; "
            "crop or pad it"
        )
    # A phone's MPO has further frames too, but they are previews and depth maps of the first.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise InvalidMediaError("The image is an animation; send the frames that matter as still images")
    # Without its trailer, a GIF may be the first frame of many.
    if image.format == "GIF" and not data.rstrip(b"\0\r\n").endswith(b";"):
        raise CorruptMediaError("image")
    if image.format == "PNG":
        # `load` verifies neither the chunk checksums nor the end marker.
        Image.open(io.BytesIO(data), formats=["PNG"]).verify()
    return image


def _convert_to_8_bit(image: ImageFile.ImageFile) -> Image.Image:
    """Pillow clamps 16-bit gray, and scales a PNG's pixels to 8 bits but not its transparent color."""
    if image.format != "PNG":
        return image
    transparent_color, raw_mode = image.info.get("transparency"), str(image.tile[0].args)
    if image.mode.startswith("I"):
        samples = np.asarray(image)
        gray = (samples >> 8).astype(np.uint8)
        if transparent_color is not None:
            gray[samples == transparent_color] = 255
        return Image.fromarray(gray)
    if transparent_color is not None and raw_mode == "RGB;16B":
        image.info["transparency"] = tuple(channel >> 8 for channel in transparent_color)
    elif (
        transparent_color is not None
        and raw_mode in _GRAY_SCALE_FACTORS
        and transparent_color < _GRAY_SCALE_FACTORS[raw_mode]
    ):
        image.info["transparency"] = transparent_color * _GRAY_SCALE_FACTORS[raw_mode]
    return image


def _flatten_alpha(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba = image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(rgba, mask=rgba)
    return background


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    # Load first, so that only metadata errors are ignored below, as image viewers ignore them.
    image.load()
    try:
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation))
    except (SyntaxError, ValueError, struct.error):
        return None
