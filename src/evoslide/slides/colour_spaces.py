"""Decoding JPEG and JPEG 2000 segments in the colour space that their container states, and converting YCbCr."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import simplejpeg

from evoslide.slides.description import Size
from evoslide.slides.reader import scale_to_uint8
from evoslide.utils.arrays import Pixels

MAX_JPEG_REDUCTION = 8  # a JPEG decoder can scale by 1/2, 1/4 or 1/8
ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"  # followed by 0 for RGB or 1 for YCbCr
JFIF_CODE, ADOBE_CODE, SCAN_CODE = 0xE0, 0xEE, 0xDA
FRAME_CODES = (0xC0, 0xC1, 0xC2)
CODESTREAM_START = b"\xff\x4f\xff\x51"
LUMA_COEFFICIENTS = (0.299, 0.587, 0.114)
FULL_RANGE = (0, 255, 128, 255, 128, 255)  # the codes of black and white for Y, and of zero and maximum for Cb and Cr


def set_jpeg_colour_space(stream: bytes, is_rgb: bool) -> bytes:
    """Replace the markers by which a decoder guesses the colour space of `stream` with one that states it.

    Scanners write RGB components with no marker, or with JFIF's, which implies YCbCr. Subsampled components are
    never RGB, whatever `is_rgb` says.
    """
    parts, start, position = [], 2, 2
    while stream[position] == 0xFF and (code := stream[position + 1]) not in (SCAN_CODE, 0xFF):
        end = position + 2 + int.from_bytes(stream[position + 2 : position + 4])
        if code in (JFIF_CODE, ADOBE_CODE):
            parts.append(stream[start:position])
            start = end
        elif code in FRAME_CODES:
            is_rgb = is_rgb and stream[position + 11] == stream[position + 14]
        position = end
    return b"".join([stream[:2], ADOBE_MARKER, b"\x00" if is_rgb else b"\x01", *parts, memoryview(stream)[start:]])


def decode_jpeg(stream: bytes, size: Size, factor: int) -> Pixels:
    """Decode a JPEG of `size` reduced by `factor`. Raise `ValueError` if it is damaged or has another size."""
    width, height = size[0] // factor, size[1] // factor
    pixels: Pixels = simplejpeg.decode_jpeg(stream, min_height=height, min_width=width, min_factor=factor, strict=True)
    if pixels.shape[:2] != (height, width):
        raise ValueError("a tile has the wrong size")
    return pixels


def is_plain_codestream(stream: bytes) -> bool:
    """Return whether decoding the JPEG 2000 `stream` returns its stored components, with no conversion to RGB.

    The decoder converts if there is a JP2 header, a component transform, or subsampled chroma.
    """
    if not stream.startswith(CODESTREAM_START):
        return False
    is_subsampled = stream[46:48] != b"\x01\x01"
    coding_style = stream.index(b"\xff\x52", 4 + int.from_bytes(stream[4:6]))
    return not is_subsampled and not stream[coding_style + 8]


def convert_ycbcr(
    samples: Any, coefficients: Sequence[float] = LUMA_COEFFICIENTS, reference: Sequence[float] = FULL_RANGE
) -> Pixels:
    """Convert 8-bit YCbCr `samples` (..., 3) to RGB, as section 21 of the TIFF specification defines it."""
    zeros, maxima = np.array(reference, np.float32).reshape(3, 2).T
    luma, blue_chroma, red_chroma = np.moveaxis((samples - zeros) * ((255, 127, 127) / (maxima - zeros)), -1, 0)
    red_weight, green_weight, blue_weight = coefficients
    red = luma + red_chroma * (2 - 2 * red_weight)
    blue = luma + blue_chroma * (2 - 2 * blue_weight)
    green = (luma - red_weight * red - blue_weight * blue) / green_weight
    return scale_to_uint8(np.stack([red, green, blue], axis=-1), 255)
