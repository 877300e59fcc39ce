"""Finds image files, and decodes them to upright RGB pixels."""

import contextlib
import logging
import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from vgmt_jax.data.image_names import IMAGE_SUFFIXES, escape_name
from vgmt_jax.errors import UserError, format_list
from vgmt_jax.paths import BucketError, list_files

logger = logging.getLogger(__name__)

# The stride of a detector's backbone. Sides rounded to it give few shapes, so images are
# batched without padding, and an image's regions do not depend on its neighbors.
STRIDE = 32
MAX_PIXELS = 120_000_000
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)  # Pillow's errors
# PostScript is excluded, because decoding it runs code.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000")
# Images that cannot be decoded. They are listed, so that they are reported as unreadable.
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".svg", ".eps", ".psd", ".tga", ".pcx", ".ico")


def list_images(directory: Path) -> list[str]:
    """Returns the relative paths of the images under `directory`, and logs the other files."""
    if not directory.is_dir():
        raise UserError(f"{directory}: no such directory")
    names, skipped = [], []
    for name, path in list_files(directory).items():
        if "/." not in f"/{name}" and _is_image(path):
            names.append(name)
        else:
            skipped.append(escape_name(name))
    if not names:
        raise UserError(f"{directory}: holds no images ({' '.join(IMAGE_SUFFIXES)})")
    if skipped:
        message = "%s: skipped %d files that are hidden or not images (%s)"
        logger.info(message, directory, len(skipped), format_list(skipped))
    return names


def _is_image(path: Path) -> bool:
    """Decides by the suffix, or by the header if the suffix is not an image's."""
    if path.name.lower().endswith(IMAGE_SUFFIXES + _UNSUPPORTED_SUFFIXES):
        return True
    if not path.is_file():  # opening a pipe would block
        return False
    try:
        with path.open("rb") as content, Image.open(content, formats=_FORMATS):
            return True
    except BucketError:  # the file may be an image
        raise
    except UNREADABLE:
        return False


def read_image(path: Path, max_side: int) -> np.ndarray:
    """Decodes an image file as `decode_image` does."""
    with path.open("rb") as content:
        return decode_image(content, max_side)


def decode_image(content: BinaryIO, max_side: int) -> np.ndarray:
    """Returns upright RGB pixels, uint8 [height, width, 3], resized by `resize_image`."""
    return resize_image(open_image(content, max_side), max_side)


def open_image(content: BinaryIO, max_side: int) -> Image.Image:
    """Decodes an image to upright RGB. A JPEG may be downscaled, but not below `max_side`."""
    with Image.open(content, formats=_FORMATS) as file:
        if file.width * file.height > MAX_PIXELS:
            raise Image.DecompressionBombError(f"more than {MAX_PIXELS:,} pixels")
        file.draft(None, (max_side, max_side))  # a JPEG decodes faster at a fraction of its size
        return convert_to_rgb(file)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Returns an RGB copy with the EXIF orientation applied, and transparency shown as white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grayscale, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def resize_image(image: Image.Image, max_side: int) -> np.ndarray:
    """Downscales an image to fit `max_side`, and rounds its sides to multiples of `STRIDE`."""
    scale = min(1, max_side / max(image.size))
    width, height = (max(1, round(side * scale / STRIDE)) * STRIDE for side in image.size)
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def find_jpeg_source(image: Image.Image) -> Path | None:
    """Returns the JPEG file that `image` was opened from, if the two are still equal.

    `open_image` decodes a large JPEG at a reduced size, so only the file gives the same pixels.
    """
    filename = getattr(image, "filename", "")
    if image.format not in ("JPEG", "MPO") or not filename:
        return None
    with contextlib.suppress(*UNREADABLE), Image.open(filename, formats=_FORMATS) as file:
        if file == image and file.getexif() == image.getexif():
            return Path(os.fsdecode(filename))
    return None
