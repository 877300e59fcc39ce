"""Readers of existing feature formats: pickles, bottom-up attention's files, and arrays."""

import base64
import codecs
import contextlib
import functools
import io
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vgmt_jax.data.feature_store import Picture, make_grid_boxes
from vgmt_jax.data.image_names import escape_name
from vgmt_jax.errors import UserError, require_extra
from vgmt_jax.features.array_pickles import read_arrays
from vgmt_jax.paths import is_local, list_files
from vgmt_jax.text_files import align_lines, open_bytes, read_lines

TORCH_SUFFIXES = (".pth", ".pt")


class FeatureEntry(NamedTuple):
    """The features of one image, which are read on demand."""

    name: str
    origin: object  # the file and line, for error messages
    read: Callable[[str], Picture]  # takes the name


@contextlib.contextmanager
def report_corrupt_input(origin: object) -> Iterator[None]:
    """Converts any failure to parse `origin` to UserError; parsers raise many exception types."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # an I/O error, so a rerun may resume
            raise OSError(error.errno, os.strerror(error.errno), str(origin)) from None
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        cause = " ".join(cause.split()) or type(error).__name__
        raise UserError(f"{origin}: corrupt, or of another format ({cause})") from None


def iterate_files(directory: Path, suffix: str) -> Iterator[FeatureEntry]:
    """Yields an entry per `<image name>.pkl` of VTLM, or per `.npz` of bottom-up attention."""
    read = {".pkl": _read_vtlm_pickle, ".npz": _read_bottom_up_archive}[suffix]
    for name, path in list_files(directory).items():
        if name.lower().endswith(suffix) and "/." not in f"/{name}":
            origin = escape_name(str(path))
            yield FeatureEntry(name[: -len(suffix)], origin, functools.partial(read, path))


def iterate_tsv_rows(path: Path) -> Iterator[FeatureEntry]:
    """Yields an entry per line of bottom-up attention's TSV, streaming its very long lines."""
    with report_corrupt_input(path), open_bytes(path) as file:
        for line_number, line in enumerate(file, 1):
            if line_number == 1 and _is_utf16(line):
                raise UserError(f"{path}: is UTF-16 or binary; save it as UTF-8")
            origin, fields = f"{path}, line {line_number}", line.strip().split(b"\t")
            if len(fields) == 6:
                name = fields[0].decode("utf-8-sig", "surrogateescape")
                yield FeatureEntry(name, origin, functools.partial(_read_bottom_up_row, fields))
            elif line.strip():
                raise UserError(f"{origin}: not id, width, height, count, boxes and features")


def _is_utf16(line: bytes) -> bool:
    return line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in line


def iterate_array_rows(
    path: Path, names: Path, key: str, channels_first: bool
) -> Iterator[FeatureEntry]:
    """Yields an entry per row of an array.

    Args:
        path: A `.npy`, HDF5 or PyTorch file: [images, width], [images, regions, width] or
            [images, side, side, width].
        names: A text file with the image name of each row.
        key: The HDF5 dataset; it may be empty if the file has only one.
        channels_first: Whether the width is the second axis instead of the last.
    """
    array = _open_array(path, key)
    lines, _ = align_lines([read_lines(names), ["row"] * len(array)], [names, path])
    sides, width = _split_row_shape(array.shape[1:], channels_first)
    if not _is_square(sides):
        advice = ""
        if _is_square(_split_row_shape(array.shape[1:], not channels_first)[0]):
            advice = f"; {'leave out' if channels_first else 'try'} --channels_first"
        raise UserError(
            f"{path}: rows of shape {array.shape[1:]} are not a vector, regions or a square grid "
            f"of width {width}{advice}"
        )
    boxes = make_grid_boxes(sides[0]) if len(sides) == 2 else None

    def read_row(row: int, name: str) -> Picture:
        features = np.moveaxis(array[row], 0, -1) if channels_first else array[row]
        return Picture(name, features.reshape(-1, width), boxes)

    for row, name in enumerate(lines):
        yield FeatureEntry(
            name, f"{path} and {names}, line {row + 1}", functools.partial(read_row, row)
        )


def _split_row_shape(shape: tuple[int, ...], channels_first: bool) -> tuple[tuple[int, ...], int]:
    """Returns the region axes and the feature width."""
    return (shape[1:], shape[0]) if channels_first else (shape[:-1], shape[-1])


def _is_square(sides: tuple[int, ...]) -> bool:
    return len(sides) <= 2 and len(set(sides)) <= 1


def _open_array(path: Path, key: str) -> Any:
    with report_corrupt_input(path):
        if path.suffix.lower() == ".npy":
            array = np.load(path, mmap_mode="r") if is_local(path) else np.load(path.open("rb"))
        elif path.suffix.lower() in TORCH_SUFFIXES:
            array = _open_tensor(path)
        else:
            import h5py

            file = h5py.File(path.open("rb"))
            keys = [name for name in file if isinstance(file[name], h5py.Dataset)]
            is_key_valid = key in file if key else len(keys) == 1
            if not is_key_valid:
                raise UserError(f"{path}: choose a --key among {', '.join(keys)}")
            array = file[key or keys[0]]
    if len(getattr(array, "shape", ())) < 2:
        raise UserError(f"{path}: not an array with a row of features for each image")
    return array


def _open_tensor(path: Path) -> np.ndarray:
    """Opens one tensor of `torch.save`, as fairseq_mmt writes it. Local files are mapped."""
    with require_extra("torch"):
        import torch

        from vgmt_jax.features.legacy_checkpoint import load_legacy_checkpoint

    mask_path = path.with_name(f"{path.stem}_mask{path.suffix}")
    if mask_path.exists():
        raise UserError(
            f"{path}: has a padding mask, {mask_path.name}, which is not read; if no region is "
            "padding, move that file"
        )
    with path.open("rb") as file:
        is_archive, can_map = file.read(2) == b"PK", is_local(path)
        file.seek(0)
        try:
            if is_archive:
                source = path if can_map else file
                tensor = torch.load(source, "cpu", weights_only=True, mmap=can_map)
            else:
                tensor = load_legacy_checkpoint(file)
        except pickle.UnpicklingError:
            raise UserError(f"{path}: rejected, since it is corrupt or not only a tensor") from None
    if not isinstance(tensor, torch.Tensor):
        raise UserError(f"{path}: contains a {type(tensor).__name__}, not one tensor of features")
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type
        tensor = tensor.float()
    return tensor.detach().numpy()


def _read_vtlm_pickle(path: Path, name: str) -> Picture:
    arrays = read_arrays(path.read_bytes(), path)
    features, boxes, labels, scores = (
        np.asarray(arrays[f"detection_{field}"])
        for field in ("features", "boxes", "classes", "scores")
    )
    return Picture(name, features, boxes, labels, scores)


def _read_bottom_up_archive(path: Path, name: str) -> Picture:
    """Reads an `.npz` file, except for its `info` entry, which is a pickle."""
    with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as file:
        features = file["x"]
        boxes = _normalize_boxes(file["bbox"], file["image_w"], file["image_h"])
    if len(features) != len(boxes) and features.shape[1:] == (len(boxes),):
        features = features.T  # MCAN saves [width, regions]
    return Picture(name, features, boxes)


def _read_bottom_up_row(fields: list[bytes], name: str) -> Picture:
    width, height, count = map(int, fields[1:4])
    boxes, features = (
        np.frombuffer(base64.b64decode(field, validate=True), "<f4").reshape(count, -1)
        for field in fields[4:]
    )
    return Picture(name, features, _normalize_boxes(boxes, width, height))


def _normalize_boxes(boxes: np.ndarray, width: int, height: int) -> np.ndarray:
    """Converts (left, top, right, bottom) pixels to (ymin, xmin, ymax, xmax) clipped to [0, 1]."""
    if boxes.shape[1:] != (4,) or not (width > 0 and height > 0):
        raise ValueError(f"boxes of shape {boxes.shape} in an image of {width}x{height} pixels")
    return (boxes / [width, height, width, height])[:, [1, 0, 3, 2]].clip(0, 1)
