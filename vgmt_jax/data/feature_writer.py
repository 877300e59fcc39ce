"""Adds images to a feature store as one transaction, which can be resumed or rolled back."""

import bisect
import dataclasses
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vgmt_jax import storage
from vgmt_jax.data import feature_shards
from vgmt_jax.data.feature_shards import DIGESTS, UNKNOWN_DIGEST, compute_digest, get_shard_paths
from vgmt_jax.data.image_names import escape_name
from vgmt_jax.errors import UserError
from vgmt_jax.paths import read_spans, remove_file

if TYPE_CHECKING:
    from vgmt_jax.data.feature_store import FeatureSpec, Manifest, Picture


class StoreWriter:
    """Adds images to a store, a shard at a time. Get one from `write_store`.

    New shards are listed as pending, which readers ignore, until the final `commit`.

    Attributes:
        names: The images in the store, including those of an interrupted addition.
    """

    def __init__(self, manifest_path: Path, manifest: Manifest, shard_size: int) -> None:
        self._manifest_path, self._directory = manifest_path, manifest_path.parent
        self._original_content = manifest_path.read_bytes() if manifest_path.exists() else None
        self._manifest = self._original_manifest = manifest
        sizes = manifest.shard_sizes + manifest.pending_shard_sizes
        names = feature_shards.read_names(self._directory, sizes, manifest.spec.record)
        self._indices = {name: index for index, name in enumerate(names)}
        self.names = self._indices.keys()
        self._shard_starts = [0, *itertools.accumulate(sizes)]  # of the shards that exist now
        self._stored_digests: dict[int, np.ndarray] = {}  # by shard, loaded on demand
        self._modified_digests: list[int] = []  # the shard of each unsaved source digest
        self._records = np.zeros(shard_size, manifest.spec.record)
        self._digests = np.zeros(shard_size, DIGESTS)
        self._buffered_names: list[str] = []
        self._created_paths: list[Path] = []

    def add(self, image: Picture, source_digest: bytes = UNKNOWN_DIGEST) -> None:
        """Adds an image.

        Args:
            image: The image's name and regions.
            source_digest: `compute_digest` of the image's file, if it has one.

        Raises:
            UserError: If the name is already in the store, or `image` does not match the spec.
        """
        if image.name in self.names:
            raise UserError(f"{self._directory}: already contains {image.name}")
        record = encode_record(image, self._manifest.spec)
        self._records[len(self._buffered_names)] = record
        self._digests[len(self._buffered_names)] = (compute_digest(record.tobytes()), source_digest)
        self._buffered_names.append(image.name)
        self._indices[image.name] = len(self._indices)
        if len(self._buffered_names) == len(self._records):
            self.commit(complete=False)

    def mark_truncated(self) -> None:
        """Records that an image had more than `spec.regions` regions."""
        self._manifest = dataclasses.replace(self._manifest, truncated=True)

    def check_detector_checksum(self, checksum: str) -> None:
        """Records the checksum of the detector's weights, which must be that of earlier runs."""
        if self._manifest.detector_checksum not in ("", checksum):
            raise UserError(
                f"{self._directory}: the weights of {self._manifest.spec.detector} have changed "
                "since this store was written; extract into a new store"
            )
        self._manifest = dataclasses.replace(self._manifest, detector_checksum=checksum)

    # The next four methods take an image that was in the store when it was opened.

    def has_same_record(self, image: Picture) -> bool:
        """Returns whether `image` encodes to the record that is stored under its name."""
        shard, index = self._locate_record(image.name)
        digest = compute_digest(encode_record(image, self._manifest.spec).tobytes())
        return bytes(self._load_digests(shard)["record"][index]) == digest

    def read_features(self, name: str) -> np.ndarray:
        """Returns the stored features without padding, [num_regions, width]."""
        shard, index = self._locate_record(name)
        records: np.ndarray = np.empty(1, self._manifest.spec.record)
        path = get_shard_paths(self._directory, shard).records
        read_spans([(path, index * records.itemsize, records.view("u1").data)])
        return records["features"][0, : records["count"][0]]

    def get_source_digest(self, name: str) -> bytes:
        """Returns the digest of the file that the image came from, or `UNKNOWN_DIGEST`."""
        shard, index = self._locate_record(name)
        return bytes(self._load_digests(shard)["source"][index])

    def set_source_digest(self, name: str, digest: bytes) -> None:
        """Records the digest of the file that the image came from."""
        shard, index = self._locate_record(name)
        self._load_digests(shard)["source"][index] = digest
        self._modified_digests.append(shard)
        if len(self._modified_digests) == len(self._records):
            self.commit(complete=False)

    def commit(self, *, complete: bool) -> None:
        """Writes the buffered data. With `complete`, readers then see all pending shards."""
        for shard in set(self._modified_digests):
            path = get_shard_paths(self._directory, shard).digests
            self._track_if_new(path)
            storage.write_atomically(path, self._stored_digests[shard].tobytes())
        self._modified_digests = []
        if self._buffered_names:
            self._write_shard()
        if complete:
            sizes = self._manifest.shard_sizes + self._manifest.pending_shard_sizes
            self._manifest = dataclasses.replace(
                self._manifest, complete=True, shard_sizes=sizes, pending_shard_sizes=()
            )
        storage.write_json(self._manifest_path, self._manifest)

    def roll_back(self) -> None:
        """Restores the files as they were when the store was opened."""
        # The shard names stay reserved until their files are gone, in case of a crash.
        reserved_count = self._manifest.reserved_shard_count
        manifest = dataclasses.replace(self._original_manifest, reserved_shard_count=reserved_count)
        storage.write_json(self._manifest_path, manifest)
        for path in self._created_paths:
            remove_file(path)
        if self._original_content is None:
            remove_file(self._manifest_path)
        else:
            storage.write_atomically(self._manifest_path, self._original_content)

    def _write_shard(self) -> None:
        shard = len(self._manifest.shard_sizes) + len(self._manifest.pending_shard_sizes)
        paths, size = get_shard_paths(self._directory, shard), len(self._buffered_names)
        if shard >= self._manifest.reserved_shard_count:
            # The reservation distinguishes the files of a killed run from those of the user.
            for path in paths:
                if path.exists():
                    raise UserError(f"{path}: is not part of this store, and would be replaced")
            self._manifest = dataclasses.replace(self._manifest, reserved_shard_count=shard + 1)
            storage.write_json(self._manifest_path, self._manifest)
        for path in paths:
            self._track_if_new(path)
        storage.write_atomically(paths.records, self._records[:size].tobytes())
        storage.write_atomically(paths.digests, self._digests[:size].tobytes())
        storage.write_json(paths.names, self._buffered_names)
        sizes = (*self._manifest.pending_shard_sizes, size)
        manifest = dataclasses.replace(self._manifest, pending_shard_sizes=sizes)
        # One statement, so that an interrupt cannot leave the shard both pending and buffered.
        self._manifest, self._buffered_names = manifest, []

    def _track_if_new(self, path: Path) -> None:
        if not path.exists():
            self._created_paths.append(path)

    def _locate_record(self, name: str) -> tuple[int, int]:
        """Returns the shard of an image and its index in that shard."""
        index = self._indices[name]
        shard = bisect.bisect_right(self._shard_starts, index) - 1
        return shard, index - self._shard_starts[shard]

    def _load_digests(self, shard: int) -> np.ndarray:
        if shard not in self._stored_digests:
            paths = get_shard_paths(self._directory, shard)
            size = self._shard_starts[shard + 1] - self._shard_starts[shard]
            self._stored_digests[shard] = feature_shards.read_digests(
                paths, size, self._records.dtype
            )
        return self._stored_digests[shard]


def encode_record(image: Picture, spec: FeatureSpec) -> np.ndarray:
    """Returns a scalar of dtype `spec.record`, or raises `UserError` if `image` is invalid."""
    _check_image(image, spec)
    count = len(image.features)
    record = np.zeros((), spec.record)
    record["count"] = count
    record["features"][:count] = image.features
    record["scores"][:count] = 1 if image.scores is None else image.scores
    if image.boxes is not None:
        record["boxes"][:count] = image.boxes
    if image.labels is not None:
        record["labels"][:count] = image.labels
    return record


def _check_image(image: Picture, spec: FeatureSpec) -> None:
    """Raises `UserError` unless the name, shapes and values of `image` are valid for `spec`."""

    def check(condition: object, message: str) -> None:
        if not condition:
            raise UserError(f"{escape_name(image.name)}: {message}")

    check(escape_name(image.name) == image.name, "its name is not UTF-8, or has a zero byte")
    count, width = image.features.shape
    expected_shapes = {"boxes": (count, 4), "labels": (count,), "scores": (count,)}
    for field, shape in expected_shapes.items():
        array = getattr(image, field)
        if array is not None:
            check(np.shape(array) == shape, f"has {field} of shape {np.shape(array)}, not {shape}")
    check(width == spec.width, f"has features of width {width}, not {spec.width}")
    check(1 <= count <= spec.regions, f"has {count} regions, not 1 to {spec.regions}")
    check(fits_float16(image.features), "has features that are not finite in 16 bits")
    check((image.boxes is not None) == spec.has_boxes, "all images must have boxes, or none")
    check((image.labels is not None) == bool(spec.labels), "all images must have labels, or none")
    if image.scores is not None:
        check(fits_float16(image.scores), "has scores that are not finite in 16 bits")
    if image.boxes is not None:
        check(np.all((image.boxes >= 0) & (image.boxes <= 1)), "has boxes outside [0, 1]")
    if image.labels is not None:
        is_valid = (image.labels >= 0) & (image.labels < len(spec.labels))
        check(np.all(is_valid), f"has labels outside the detector's {len(spec.labels)}")


def fits_float16(array: np.ndarray) -> bool:
    """Returns whether every value of `array` is finite after conversion to float16."""
    return bool(np.all(np.abs(array) <= np.finfo(np.float16).max))
