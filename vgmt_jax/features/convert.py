"""Converts features from another format to a feature store."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from vgmt_jax.data.feature_store import (
    MAX_REGIONS,
    VTLM_DETECTOR,
    FeatureSpec,
    Picture,
    write_store,
)
from vgmt_jax.data.feature_writer import StoreWriter
from vgmt_jax.errors import UserError
from vgmt_jax.features import feature_files
from vgmt_jax.features.feature_files import FeatureEntry
from vgmt_jax.paths import list_files
from vgmt_jax.progress import create_progress_bar

logger = logging.getLogger(__name__)

_VTLM_LABEL_COUNT = 601


@dataclasses.dataclass(frozen=True)
class ConvertSettings:
    """The flags of `vgmt convert`.

    Attributes:
        input: A directory of `.pkl` or `.npz` files, a `.tsv` file, or a `.npy`, HDF5 or
            `.pth` array.
        output: The directory of a new or existing store.
        detector: A name for the model that computed the features.
        regions: The number of leading regions to keep per image; 0 keeps all.
        labels: For VTLM's pickles, a JSON file of class names.
        names: For an array, a text file with the image name of each row.
        key: For an HDF5 file with several datasets, the one to read.
        channels_first: For an array, whether the width is the second axis instead of the last.
    """

    input: Path
    output: Path
    detector: str = ""
    regions: int = 0
    labels: Path | None = None
    names: Path | None = None
    key: str = ""
    channels_first: bool = False


class _Reader(NamedTuple):
    iterate_entries: Callable[[], Iterator[FeatureEntry]]
    has_variable_region_counts: bool


def convert_features(settings: ConvertSettings) -> None:
    """Adds the images that are not yet in a store, and rejects new values under a stored name."""
    reader = _select_reader(settings)
    spec = _infer_spec(reader, settings)
    _check_region_count(spec, settings)
    seen_names, truncated_count = set(), 0
    with (
        write_store(settings.output, spec) as store,
        create_progress_bar("convert", None, "image") as progress,
    ):
        for entry in reader.iterate_entries():
            if entry.name in seen_names or not entry.name:
                raise UserError(f"{entry.origin}: the name {entry.name!r} is blank, or repeated")
            seen_names.add(entry.name)
            image = _read_entry(entry)
            if settings.regions and len(image.features) > settings.regions:
                image = _truncate_regions(image, settings.regions)
                store.mark_truncated()
                truncated_count += 1
            try:
                _add_or_compare(store, image, settings.output)
            except UserError as error:
                raise UserError(f"{entry.origin}: {error}") from None
            progress.update()
    summary = f"{len(seen_names)} images, up to {spec.regions} regions each"
    if truncated_count:
        summary += f"; {truncated_count} had more and were truncated"
    logger.info("%s: %s", settings.output, summary)


def _check_region_count(spec: FeatureSpec, settings: ConvertSettings) -> None:
    if spec.regions <= MAX_REGIONS:
        return
    advice = "keep fewer with --regions"
    is_region_array = settings.names and not spec.has_boxes
    if is_region_array and not settings.regions and not settings.channels_first:
        advice += f", or give --channels_first if {spec.regions} is the feature width"
    raise UserError(
        f"{settings.input}: {spec.regions} regions of width {spec.width} per image exceed the "
        f"limit of {MAX_REGIONS} regions; {advice}"
    )


def _add_or_compare(store: StoreWriter, image: Picture, output: Path) -> None:
    if image.name not in store.names:
        store.add(image)
    elif not store.has_same_record(image):
        raise UserError(
            f"{output} has different features under the name {image.name}; "
            "convert into a new store, or use distinct names"
        )


def _select_reader(settings: ConvertSettings) -> _Reader:
    path, name = settings.input, settings.input.name.lower()
    if path.is_dir():
        suffixes = {file[-4:].lower() for file in list_files(path)} & {".pkl", ".npz"}
        if len(suffixes) != 1:
            raise UserError(f"{path}: a directory must contain either .pkl or .npz files")
        (suffix,) = suffixes
        return _Reader(lambda: feature_files.iterate_files(path, suffix), suffix == ".npz")
    if ".tsv" in name:
        return _Reader(lambda: feature_files.iterate_tsv_rows(path), True)
    if not name.endswith((".npy", ".h5", ".hdf5", *feature_files.TORCH_SUFFIXES)):
        raise UserError(f"{path}: not a directory, a .tsv, a .npy, a .pth or an HDF5 file")
    names = settings.names
    if names is None:
        raise UserError(f"{path}: an array needs --names, a file with each row's image name")
    return _Reader(
        lambda: feature_files.iterate_array_rows(
            path, names, settings.key, settings.channels_first
        ),
        False,
    )


def _read_entry(entry: FeatureEntry) -> Picture:
    with feature_files.report_corrupt_input(entry.origin):
        image = entry.read(entry.name)
    shape = image.features.shape
    if len(shape) != 2 or 0 in shape:
        raise UserError(f"{entry.origin}: its features have shape {shape}")
    for field in Picture._fields[1:]:
        array = getattr(image, field)
        if array is None:
            continue
        if array.dtype.kind not in "biuf":
            raise UserError(f"{entry.origin}: its {field} have dtype {array.dtype}, not a real one")
        if array.shape[:1] != shape[:1]:
            raise UserError(
                f"{entry.origin}: has features of shape {shape}, but {field} of shape {array.shape}"
            )
    return image


def _truncate_regions(image: Picture, count: int) -> Picture:
    extras = (None if array is None else array[:count] for array in image[2:])
    return Picture(image.name, image.features[:count], *extras)


def _infer_spec(reader: _Reader, settings: ConvertSettings) -> FeatureSpec:
    """Derives the spec from the first image. Only VTLM's pickles have labels."""
    first_entry = next(reader.iterate_entries(), None)
    if first_entry is None:
        raise UserError(f"{settings.input}: contains no features")
    example = _read_entry(first_entry)
    region_count, width = example.features.shape
    if example.labels is None and not settings.detector:
        raise UserError("give --detector: a name for the model that computed these features")
    if reader.has_variable_region_counts and not settings.regions:
        region_count = max(len(_read_entry(entry).features) for entry in reader.iterate_entries())
    return FeatureSpec(
        detector=settings.detector or VTLM_DETECTOR,
        width=width,
        regions=settings.regions or region_count,
        has_boxes=example.boxes is not None,
        labels=() if example.labels is None else _read_label_names(settings.labels),
    )


def _read_label_names(path: Path | None) -> tuple[str, ...]:
    if path is None:
        return tuple(map(str, range(_VTLM_LABEL_COUNT)))
    try:
        names = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[int, str])
        return tuple(names[index] for index in range(len(names)))
    except ValueError, KeyError:
        raise UserError(f'{path}: not JSON like {{"0": "Tortoise", "1": ...}}') from None
