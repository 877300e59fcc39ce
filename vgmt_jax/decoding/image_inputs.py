"""Resolves the images that a caller gives (names, files, PIL images, arrays) to a feature store."""

import functools
import logging
import math
import numbers
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from vgmt_jax.data.feature_store import (
    MANIFEST_FILE,
    FeatureSpec,
    FeatureStore,
    Picture,
    make_grid_boxes,
    write_store,
)
from vgmt_jax.data.image_names import NO_IMAGE, NameIndex
from vgmt_jax.data.splits import MissingImages, check_missing_images, find_images
from vgmt_jax.errors import UserError
from vgmt_jax.features.extractor_loading import load_extractor_for_spec
from vgmt_jax.features.feature_arrays import convert_to_regions
from vgmt_jax.features.images import UNREADABLE, find_jpeg_source, list_images
from vgmt_jax.features.pipeline import ImageSource, extract_regions
from vgmt_jax.model_io import TrainedModel, check_missing_images_option
from vgmt_jax.paths import as_path

logger = logging.getLogger(__name__)

type ImageInput = str | Path | Image.Image | Picture | npt.ArrayLike | None
type Images = Iterable[ImageInput] | None
type Features = str | Path | FeatureStore | None


def resolve_images(
    trained: TrainedModel,
    images: Images,
    features: Features,
    missing: MissingImages,
    is_required: np.ndarray,
    origin: object,
) -> tuple[np.ndarray, FeatureStore | None]:
    """Finds or computes the regions of each sentence's image.

    Args:
        trained: A model that takes images.
        images: One item per sentence, as `Translator.translate` describes.
        features: The store or the directory of images that names refer to.
        missing: What to do about a required image that is absent.
        is_required: bool [sentences]: false for the sentences that need no image.
        origin: What error messages call `images`.

    Returns:
        Each image's index in the store or NO_IMAGE, [sentences], and the store.
    """
    check_missing_images_option(missing)
    no_images = np.full(len(is_required), NO_IMAGE)
    if images is None:
        if trained.open_store(features, missing) is not None:
            raise UserError("this model needs images: give --images, a name for each sentence")
        return no_images, None
    spec = trained.metadata.model.features
    assert spec is not None
    items = _list_items(images, len(is_required), origin)
    names = {index: str(item) for index, item in enumerate(items) if _is_name(item)}
    values = {
        index: item for index, item in enumerate(items) if item is not None and index not in names
    }
    all_names = [names.get(index, "") for index in range(len(items))]

    location: object = "the input"
    if names and (_is_store(features) or not spec.max_side):
        store = trained.open_store(features, missing)
        if store is not None and not values:
            return find_images(all_names, store, missing, origin, is_required), store
        if store is not None:
            values |= _read_from_store(names, store)
            location = store.directory
        elif not values:
            return no_images, None
    elif names:
        values |= _find_files(names, features)
        location = features or "this file system"
    is_absent = np.array([index not in values for index in range(len(items))], bool)
    check_missing_images(all_names, is_absent & is_required, missing, origin, location)
    return _build_store(values, len(items), spec, origin)


def _list_items(images: Any, sentence_count: int, origin: object) -> list[Any]:
    is_single_image = isinstance(images, str | os.PathLike | Picture | Image.Image)
    if is_single_image or not isinstance(images, Iterable):
        raise UserError(
            f"{origin}: expected a list of images, one per sentence, not {type(images).__name__}"
        )
    items = list(images)
    if len(items) != sentence_count:
        noun = "image names" if all(map(_is_name, items)) else "images"
        raise UserError(f"{origin}: {len(items)} {noun} for {sentence_count} sentences")
    return items


def _is_name(item: object) -> bool:
    """An integer is a name too: bottom-up attention's stores use COCO ids."""
    return isinstance(item, str | os.PathLike | numbers.Integral) or hasattr(item, "joinpath")


def _is_store(features: Features) -> bool:
    if features is None or isinstance(features, FeatureStore):
        return features is not None
    return (as_path(features) / MANIFEST_FILE).exists()


def _read_from_store(names: Mapping[int, str], store: FeatureStore) -> dict[int, Picture]:
    """Returns the regions of the names that the store has, without padding."""
    regions = store.lookup(store.index.find(list(names.values())))
    arrays = (regions.features, regions.boxes, regions.labels, regions.scores)
    return {
        index: Picture("", *(array[row, mask] for array in arrays))
        for row, (index, mask) in enumerate(zip(names, regions.mask, strict=True))
        if mask.any()
    }


def _find_files(names: Mapping[int, str], directory: Any) -> dict[int, Path]:
    """Returns the files that exist. Without a directory, the names are paths."""
    if directory is None:
        paths = {index: as_path(name) for index, name in names.items()}
        return {index: path for index, path in paths.items() if path.is_file()}
    directory = as_path(directory)
    file_names = list_images(directory)
    matches = NameIndex(file_names, directory).find(list(names.values()))
    return {
        index: directory / file_names[match]
        for index, match in zip(names, matches, strict=True)
        if match != NO_IMAGE
    }


def _build_store(
    values: Mapping[int, Any], sentence_count: int, spec: FeatureSpec, origin: object
) -> tuple[np.ndarray, FeatureStore | None]:
    """Writes the regions to a temporary store, so that they are checked and rounded as any are."""
    image_indices = np.full(sentence_count, NO_IMAGE)
    if not values:
        return image_indices, None
    distinct: dict[str, Any] = {}  # a file or an object that is repeated is processed once
    store_indices: dict[object, int] = {}
    for index, value in sorted(values.items()):
        key = value if _is_name(value) else id(value)
        if key not in store_indices:
            store_indices[key] = len(distinct)
            distinct[f"{origin}[{index}]"] = value
        image_indices[index] = store_indices[key]
    sources = {
        name: value
        for name, value in distinct.items()
        if _is_name(value) or isinstance(value, Image.Image)
    }
    regions = {
        name: _fill_missing_fields(convert_to_regions(value, name, spec), spec)
        for name, value in distinct.items()
        if name not in sources
    }
    if sources:
        regions |= _run_extractor(sources, spec)
    with tempfile.TemporaryDirectory() as directory:
        with write_store(directory, spec) as writer:
            for name in distinct:
                writer.add(regions[name])
        store = FeatureStore(directory)
        store.load_into_memory()
    return image_indices, store


def _run_extractor(sources: Mapping[str, ImageSource], spec: FeatureSpec) -> dict[str, Picture]:
    if not spec.max_side:
        raise UserError(
            f"{next(iter(sources))}: is an image, but this model's features, from {spec}, did not "
            "come from `vgmt extract`; give a feature array, or a name in a feature store"
        )
    loaded_sources = {name: _load_source(name, source) for name, source in sources.items()}
    extracted = extract_regions(loaded_sources, load_extractor_for_spec(spec))
    regions = {image.name: image for image, _ in extracted}
    for name, source in sources.items():
        if name not in regions:
            description = name if isinstance(source, Image.Image) else source
            raise UserError(f"{description}: not a readable image for {spec.detector}")
    return regions


def _load_source(name: str, source: ImageSource) -> ImageSource:
    if not isinstance(source, Image.Image):
        return source
    try:
        source.load()
    except (*UNREADABLE, AssertionError):  # Pillow asserts that the file is still open
        raise UserError(f"{name}: the PIL image is corrupt, or its file was closed") from None
    return find_jpeg_source(source) or source


def _fill_missing_fields(image: Picture, spec: FeatureSpec) -> Picture:
    """Adds the boxes and labels that the model was trained with, and drops those it was not."""
    region_count = len(image.features)
    if not spec.has_boxes:
        image = image._replace(boxes=None)
    elif image.boxes is None:
        image = image._replace(boxes=_make_default_boxes(region_count, spec))
    if not spec.labels:
        return image._replace(labels=None)
    if image.labels is None:  # a score of 0 marks the label as unknown
        scores = np.zeros(region_count) if image.scores is None else image.scores
        return image._replace(labels=np.zeros(region_count, int), scores=scores)
    return image


def _make_default_boxes(region_count: int, spec: FeatureSpec) -> np.ndarray:
    """Returns grid cells if the model's regions can be a grid, or else the entire image."""
    side = math.isqrt(region_count)
    if not spec.labels and side**2 == region_count == spec.regions:
        if side > 1:
            _warn_about_boxes(spec, f"the regions are taken as a {side}x{side} grid, row by row")
        return make_grid_boxes(side)
    _warn_about_boxes(spec, "each region gets the box of the entire image")
    return make_grid_boxes(1).repeat(region_count, axis=0)


@functools.cache  # once per process, since callers translate in loops
def _warn_about_boxes(spec: FeatureSpec, substitute: str) -> None:
    logger.warning(
        "A feature array has no boxes, but the features of %s have, so %s. If the architecture "
        'reads boxes, give Picture("", features, boxes) for the same result as from a store.',
        spec.detector,
        substitute,
    )
