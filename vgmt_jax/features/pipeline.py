"""Decodes images on a thread pool, and runs an extractor on batches of the same shape."""

import collections
import io
import itertools
import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from vgmt_jax.data.feature_shards import UNKNOWN_DIGEST, compute_digest
from vgmt_jax.data.feature_store import Picture
from vgmt_jax.data.image_names import escape_name
from vgmt_jax.errors import UserError
from vgmt_jax.features.extractor_loading import LoadedExtractor
from vgmt_jax.features.feature_arrays import convert_to_regions
from vgmt_jax.features.images import UNREADABLE, convert_to_rgb, open_image
from vgmt_jax.paths import BucketError

logger = logging.getLogger(__name__)

WINDOW_SIZE = 256  # images decoded at a time; batches are formed within a window

type ImageSource = Path | Image.Image


class _DecodedImage(NamedTuple):
    pixels: np.ndarray
    boxes: np.ndarray | None
    digest: bytes  # of the file


def extract_regions(
    sources: Mapping[str, ImageSource], loaded: LoadedExtractor
) -> Iterator[tuple[Picture, bytes]]:
    """Yields the regions of images, in no fixed order. Failures are logged and omitted.

    Args:
        sources: A file or a loaded PIL image for each name.
        loaded: The extractor.

    Yields:
        An image's regions, under its name in `sources`, and the digest of its file.
    """
    extractor, spec = loaded
    for window in _decode_windows(sources, loaded):
        for names, pixels in _batch_by_shape(window, extractor.batch_pixels):
            try:
                outputs = extractor.extract(pixels)
            except UserError as error:
                for name in names:
                    _log_failure(name, sources[name], error)
                continue
            if len(outputs) != len(names):
                raise UserError(
                    f"{type(extractor).__name__}.extract returned {len(outputs)} items for "
                    f"{len(names)} images; return one item per image"
                )
            for name, output in zip(names, outputs, strict=True):
                regions = convert_to_regions(output, name, spec)
                if window[name].boxes is not None:
                    regions = regions._replace(boxes=window[name].boxes)
                yield regions, window[name].digest


def _log_failure(name: str, source: ImageSource, error: UserError) -> None:
    logger.warning("%s: not extracted (%s)", _describe(name, source), error)


def _describe(name: str, source: ImageSource) -> str:
    return name if isinstance(source, Image.Image) else escape_name(str(source))


def _decode_windows(
    sources: Mapping[str, ImageSource], loaded: LoadedExtractor
) -> Iterator[dict[str, _DecodedImage]]:
    """Decodes the next window on other threads while the caller processes the current one."""

    def decode(name: str) -> _DecodedImage | None:
        return _decode_source(name, sources[name], loaded)

    names = list(sources)
    with ThreadPoolExecutor() as pool:
        prefetched = pool.map(decode, names[:WINDOW_SIZE])
        for start in range(0, len(names), WINDOW_SIZE):
            stop = start + WINDOW_SIZE
            decoded = zip(names[start:stop], prefetched, strict=True)
            window = {name: image for name, image in decoded if image is not None}
            prefetched = pool.map(decode, names[stop : stop + WINDOW_SIZE])
            yield window


def _decode_source(name: str, source: ImageSource, loaded: LoadedExtractor) -> _DecodedImage | None:
    """Returns None, and logs the cause, if the image is unreadable."""
    try:
        if escape_name(name) != name:
            raise ValueError("its name is not UTF-8; rename it")
        if isinstance(source, Image.Image):
            image, digest = convert_to_rgb(source), UNKNOWN_DIGEST
        else:
            content = source.read_bytes()
            image = open_image(io.BytesIO(content), loaded.spec.max_side)
            digest = compute_digest(content)
    except BucketError:  # the image may be valid
        raise
    except UNREADABLE as error:
        is_unidentified = isinstance(error, UnidentifiedImageError)
        cause = "not in a supported image format" if is_unidentified else error
        logger.warning("%s: unreadable (%s)", _describe(name, source), cause)
        return None
    try:
        pixels = loaded.extractor.preprocess(image)
    except UserError as error:
        _log_failure(name, source, error)
        return None
    return _DecodedImage(pixels, loaded.extractor.compute_boxes(image.size), digest)


def _batch_by_shape(
    window: Mapping[str, _DecodedImage], batch_pixels: int
) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """Yields names, and their pixels [images, height, width, channels]."""
    names_by_shape = collections.defaultdict(list)
    for name, image in window.items():
        names_by_shape[image.pixels.shape].append(name)
    for (height, width, *_), names in names_by_shape.items():
        batch_size = max(1, batch_pixels // (height * width))
        for batch in itertools.batched(names, batch_size, strict=False):
            yield batch, np.stack([window[name].pixels for name in batch])
