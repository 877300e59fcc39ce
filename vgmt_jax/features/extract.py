"""Extracts the features of a directory of images into a feature store."""

import contextlib
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from vgmt_jax.data.feature_shards import UNKNOWN_DIGEST, compute_digest
from vgmt_jax.data.feature_store import write_store
from vgmt_jax.data.feature_writer import StoreWriter
from vgmt_jax.data.image_names import escape_name
from vgmt_jax.errors import UserError, format_list
from vgmt_jax.features.extractor_loading import load_extractor
from vgmt_jax.features.extractors import ExtractorSettings
from vgmt_jax.features.images import list_images
from vgmt_jax.features.pipeline import WINDOW_SIZE, extract_regions
from vgmt_jax.progress import create_progress_bar

logger = logging.getLogger(__name__)

# The relative distance allowed between two extractions of a region; batches and devices differ.
_FEATURE_TOLERANCE = 0.01


def extract_features(
    images: Path, output: Path, extractor_name: str, settings: ExtractorSettings
) -> list[str]:
    """Adds the images that are not yet in a store.

    Args:
        images: A directory, which is searched recursively.
        output: The directory of a new or existing store.
        extractor_name: A registered name, or empty for the default.
        settings: The extractor's settings.

    Returns:
        The names of the images that could not be extracted.

    Raises:
        UserError: If the store has features of another image under one of the names.
    """
    files = {name: images / name for name in list_images(images)}
    loaded = load_extractor(extractor_name, settings)
    with write_store(output, loaded.spec) as store:
        store.check_detector_checksum(loaded.extractor.checksum)
        stored = {name: path for name, path in files.items() if name in store.names}
        new = {name: path for name, path in files.items() if name not in store.names}
        unverified = _compare_source_digests(stored, store, output)
        logger.info("%d images, %d not yet in %s", len(files), len(new), output)
        remaining = unverified | new
        with create_progress_bar("extract", len(remaining), "image") as progress:
            for image, digest in extract_regions(unverified, loaded):
                if not _are_features_close(store.read_features(image.name), image.features):
                    raise _make_conflict_error([files[image.name]], output)
                store.set_source_digest(image.name, digest)
                del remaining[image.name]
                progress.update()
            for image, digest in extract_regions(new, loaded):
                store.add(image, digest)
                del remaining[image.name]
                progress.update()
    return list(map(escape_name, remaining))


def _compare_source_digests(
    files: Mapping[str, Path], store: StoreWriter, output: Path
) -> dict[str, Path]:
    """Rejects changed files. Returns those with no digest to compare, as in a version 1 store."""

    def read_digest(path: Path) -> bytes:
        with contextlib.suppress(OSError):  # reported when the file is decoded
            return compute_digest(path.read_bytes())
        return UNKNOWN_DIGEST

    unverified, changed = {}, []
    with ThreadPoolExecutor() as pool:
        digests = pool.map(read_digest, files.values(), buffersize=WINDOW_SIZE)
        for (name, path), digest in zip(files.items(), digests, strict=True):
            expected = store.get_source_digest(name)
            if UNKNOWN_DIGEST in (digest, expected):
                unverified[name] = path
            elif digest != expected:
                changed.append(path)
    if changed:
        raise _make_conflict_error(changed, output)
    return unverified


def _make_conflict_error(paths: list[Path], output: Path) -> UserError:
    return UserError(
        f"{format_list(paths)}: {output} has features of a different image under the same name; "
        "extract into a new store, or give --images a parent directory so that the names differ"
    )


def _are_features_close(stored: np.ndarray, extracted: np.ndarray) -> bool:
    """Compares regardless of order, since rounding can swap regions of nearly equal score."""
    # Only the top half is compared, since rounding can push the last regions out of the top k.
    top_regions = stored[: (len(stored) + 1) // 2].astype(np.float32)
    return all(
        np.linalg.norm(extracted - region, axis=1).min()
        <= _FEATURE_TOLERANCE * np.linalg.norm(region)
        for region in top_regions
    )
