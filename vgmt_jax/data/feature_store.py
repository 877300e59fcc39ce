"""The feature store: region features on disk, as a manifest and shards of 16-bit records.

Every image has one record of the fixed-size dtype `FeatureSpec.record`. Images are indexed in
order of insertion across the shards, so an index determines a file and a byte offset.
"""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import numpy as np

from vgmt_jax import output_safety, storage
from vgmt_jax.data import feature_compatibility, feature_shards
from vgmt_jax.data.feature_records import gather_regions, truncate_records
from vgmt_jax.data.feature_shards import get_shard_paths
from vgmt_jax.data.feature_writer import StoreWriter
from vgmt_jax.data.image_names import NO_IMAGE, NameIndex
from vgmt_jax.data.records import Regions
from vgmt_jax.errors import UserError
from vgmt_jax.paths import as_path

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
MANIFEST_FILE = "store.json"
MAX_REGIONS = 1024
VTLM_DETECTOR = "faster_rcnn_inception_resnet_v2_atrous_oid_v4"
_MAX_SHARD_BYTES = 2**28
_COUNT_SAMPLE_SIZE = 64  # records that are read to determine whether region counts vary


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """The origin and the shape of a store's features. A model records the spec it was trained on.

    Attributes:
        detector: The name of the network that computed the features.
        width: The size of a region's feature vector.
        regions: The maximum number of regions per image.
        has_boxes: Whether regions have bounding boxes.
        labels: The detector's class names; empty if regions have no label.
        max_side: The `--max_side` of `vgmt extract`; 0 for features from another source.
        extractor: The name of the registered extractor; empty for converted features and for the
            default DETR family.
        plugin: The plugin that provides `extractor`. It is informational, so equality ignores it.
        recipe: `name=value` for anything else that determines the features, such as a backbone's
            weights and preprocessing. Format versions before 3 have none.
    """

    detector: str
    width: int
    regions: int
    has_boxes: bool = True
    labels: tuple[str, ...] = ()
    max_side: int = 0
    extractor: str = ""
    plugin: str = dataclasses.field(default="", compare=False)
    recipe: tuple[str, ...] = ()

    @property
    def record(self) -> np.dtype:
        """The structured dtype of one image's record. Regions beyond `count` are zero."""
        return np.dtype(
            [
                ("features", "<f2", (self.regions, self.width)),
                ("boxes", "<f2", (self.regions, 4)),
                ("labels", "<u2", (self.regions,)),
                ("scores", "<f2", (self.regions,)),
                ("count", "<u2"),
            ]
        )

    @property
    def has_unnamed_labels(self) -> bool:
        """Whether the labels are class indices, as `import` and `convert` record by default."""
        return bool(self.labels) and self.labels == tuple(map(str, range(len(self.labels))))

    def __str__(self) -> str:
        boxes = "" if self.has_boxes else ", no boxes"
        max_side = f", --max_side={self.max_side}" if self.max_side else ""
        extractor = f", extractor {self.extractor}" if self.extractor else ""
        return f"{self.detector} (width {self.width}{boxes}{max_side}{extractor})"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The contents of `store.json`."""

    format_version: int
    spec: FeatureSpec
    complete: bool  # whether the first write has finished
    shard_sizes: tuple[int, ...]  # images in each shard
    truncated: bool = False  # whether `convert --regions` dropped any region
    pending_shard_sizes: tuple[int, ...] = ()  # of an unfinished write; readers ignore them
    reserved_shard_count: int = 0  # the files of the shards below this index are the store's
    detector_checksum: str = ""  # of the weights that `vgmt extract` ran


class Picture(NamedTuple):
    """One image's regions, as the input of `StoreWriter.add`.

    Attributes:
        name: The name by which a corpus refers to the image.
        features: [num_regions, width].
        boxes: [num_regions, 4], as ymin, xmin, ymax, xmax in [0, 1]. Required if and only if
            `FeatureSpec.has_boxes`.
        labels: [num_regions], indices into `FeatureSpec.labels`. Required if and only if that is
            not empty.
        scores: [num_regions], the confidence in each label; 1 by default.
    """

    name: str
    features: np.ndarray
    boxes: np.ndarray | None = None
    labels: np.ndarray | None = None
    scores: np.ndarray | None = None


class FeatureStore:
    """A complete feature store, open for reading.

    Attributes:
        directory: The store's local or remote directory.
        spec: The spec of the records that `read` returns. `for_model` may lower its `regions`.
        names: The image names, by index.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = as_path(directory)
        if not (self.directory / MANIFEST_FILE).is_file():
            raise UserError(
                f"{directory}: not a feature store (no {MANIFEST_FILE}); see `vgmt extract`"
            )
        manifest = storage.read_versioned(self.directory / MANIFEST_FILE, Manifest, FORMAT_VERSION)
        if not manifest.complete:
            raise UserError(
                f"{directory}: this feature store is incomplete; run the command that was "
                "writing it again to finish it"
            )
        self.spec = manifest.spec
        self._manifest = manifest
        self.names = feature_shards.read_names(
            self.directory, manifest.shard_sizes, self.spec.record
        )
        self._shard_starts = np.cumsum([0, *manifest.shard_sizes])
        self._cached_records: np.ndarray | None = None

    def find(self, name: str) -> int:
        """Returns the index of the image `name`, or `NO_IMAGE`. See `NameIndex` for the rules."""
        return int(self.index.find([name])[0])

    def lookup(self, indices: Sequence[int] | np.ndarray) -> Regions:
        """Returns the regions of a batch of images.

        Args:
            indices: [batch], image indices in any order. `NO_IMAGE` masks all regions.

        Returns:
            Arrays of shape [batch, spec.regions, ...]. The features are float16.
        """
        unique_indices, inverse = np.unique(np.asarray(indices, np.int64), return_inverse=True)
        return gather_regions(self.read(unique_indices), inverse)

    def read(self, indices: np.ndarray) -> np.ndarray:
        """Returns the records at ascending `indices`, [n]. That of `NO_IMAGE` is all zeros."""
        records = np.empty(len(indices), self._manifest.spec.record)
        missing_count = (indices == NO_IMAGE).sum()  # `NO_IMAGE` is negative, so it sorts first
        records[:missing_count] = 0
        if self._cached_records is None:
            feature_shards.read_records(self.directory, self._shard_starts, indices, records)
        else:
            records[missing_count:] = self._cached_records[indices[missing_count:]]
        return truncate_records(records, self.spec.record)

    def load_into_memory(self) -> None:
        """Caches all records, so that later reads do no I/O."""
        if self._cached_records is None:
            indices = np.arange(len(self.names))
            records = np.empty(len(indices), self._manifest.spec.record)
            feature_shards.read_records(self.directory, self._shard_starts, indices, records)
            self._cached_records = records

    @functools.cached_property
    def index(self) -> NameIndex:
        """The index of `names`, built on first use."""
        return NameIndex(self.names, self.directory)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A cache key that changes with any name or record. It reads no record."""
        shard_fingerprints = feature_shards.map_shards(
            self.directory,
            lambda shard: feature_shards.compute_shard_fingerprint(
                get_shard_paths(self.directory, shard)
            ),
            len(self._manifest.shard_sizes),
        )
        names = msgspec.json.encode(self.names)
        return hashlib.sha256(b"".join([names, *shard_fingerprints])).hexdigest()

    def digest_records(self, indices: Sequence[int] | np.ndarray) -> str:
        """Returns a digest of every record at `indices`, in that order, ignoring `NO_IMAGE`.

        It depends neither on the other images nor on the format version.
        """
        indices = np.asarray(indices, np.int64)
        indices = indices[indices != NO_IMAGE]
        shards = set(np.searchsorted(self._shard_starts, indices, side="right") - 1)
        sizes = self._manifest.shard_sizes

        def read_digests(shard: int) -> np.ndarray:
            if shard not in shards:
                return np.zeros(sizes[shard], feature_shards.DIGESTS)
            paths = get_shard_paths(self.directory, shard)
            return feature_shards.read_digests(paths, sizes[shard], self._manifest.spec.record)

        by_shard = feature_shards.map_shards(self.directory, read_digests, len(sizes))
        digests = np.concatenate([np.zeros(0, feature_shards.DIGESTS), *by_shard])
        return hashlib.sha256(digests["record"][indices].tobytes()).hexdigest()

    def for_model(self, spec: FeatureSpec) -> Self:
        """Returns this store as a model with feature spec `spec` must read it.

        If the store has more regions per image than the model, and they are ranked detections,
        the result is a view of the first `spec.regions`. Image indices are unchanged.

        Raises:
            UserError: If the features were made in another way than the model's.
        """
        feature_compatibility.check_same_extractor(self.spec, spec, self.directory)
        feature_compatibility.check_same_labels(self.spec, spec, self.directory)
        if self.spec.regions == spec.regions:
            return self
        if self.spec.regions < spec.regions and self._has_variable_region_counts():
            return self
        if self.spec.regions < spec.regions or not self._has_ranked_regions():
            raise UserError(
                f"{self.directory}: has {self.spec.regions} regions per image, but the model takes "
                f"{spec.regions}; make a store in the same way as the model's"
            )
        logger.info(
            "%s: the model takes the first %d of %d regions",
            self.directory,
            spec.regions,
            self.spec.regions,
        )
        view = copy.copy(self)
        view.spec = dataclasses.replace(self.spec, regions=spec.regions)
        return view

    def _has_ranked_regions(self) -> bool:
        """Returns whether regions are detections by descending score, not grid cells or tokens."""
        # The default extractor always ranks its detections. Another one may return a grid.
        is_default_extractor = self.spec.max_side > 0 and not self.spec.extractor
        if is_default_extractor or self.spec.labels:
            return True
        if not self.spec.has_boxes or not self.names:
            return False
        boxes = self.read(np.arange(1))["boxes"][0]
        side = math.isqrt(len(boxes))
        return not np.array_equal(boxes, make_grid_boxes(side).astype(boxes.dtype))

    def _has_variable_region_counts(self) -> bool:
        """Returns whether `spec.regions` is the largest count in the input, and not a setting."""
        if self.spec.max_side or self._manifest.truncated or self.spec != self._manifest.spec:
            return False
        if len(self.names) == 1:  # bottom-up attention is the only detector whose counts vary
            return self._has_ranked_regions() and not self.spec.labels
        sample = np.arange(0, len(self.names), len(self.names) // _COUNT_SAMPLE_SIZE + 1)
        return bool(np.any(self.read(sample)["count"] < self.spec.regions))


def make_grid_boxes(side: int) -> np.ndarray:
    """Returns the boxes of a square grid's cells in row-major order, [side * side, 4]."""
    corners = np.indices((side, side)).reshape(2, -1).T
    return np.hstack([corners, corners + 1]) / side


@contextlib.contextmanager
def write_store(
    directory: str | Path, spec: FeatureSpec, shard_size: int = 1024
) -> Iterator[StoreWriter]:
    """Opens a new or existing store for adding images, as one transaction.

    Readers see the additions only after the `with` block succeeds. A `UserError` rolls them back.
    Any other exception keeps them, so that the next call can resume.

    Args:
        directory: The store's local or remote directory.
        spec: The spec of the features to add. It must equal that of an existing store.
        shard_size: The maximum number of images per shard.

    Yields:
        A writer, whose `add` method takes one `Picture`.
    """
    directory = as_path(directory)
    if spec.regions > MAX_REGIONS:
        raise UserError(
            f"{directory}: {spec.regions} regions per image; the limit is {MAX_REGIONS}"
        )
    shard_size = min(shard_size, _MAX_SHARD_BYTES // spec.record.itemsize + 1)
    with output_safety.lock_directory(directory, MANIFEST_FILE, "feature store"):
        writer = StoreWriter(
            directory / MANIFEST_FILE, _prepare_manifest(directory, spec), shard_size
        )
        try:
            writer.commit(complete=False)
            yield writer
            writer.commit(complete=True)
        except UserError:
            writer.roll_back()
            raise
        except BaseException:
            writer.commit(complete=False)
            raise


def _prepare_manifest(directory: Path, spec: FeatureSpec) -> Manifest:
    """Returns the current-version manifest of a store to which `spec` features can be added."""
    if not (directory / MANIFEST_FILE).exists():
        return Manifest(FORMAT_VERSION, spec, complete=False, shard_sizes=())
    manifest = storage.read_versioned(directory / MANIFEST_FILE, Manifest, FORMAT_VERSION)
    reserved_count = manifest.reserved_shard_count
    if manifest.format_version == 1 and not manifest.complete:
        # Its writer may have been killed while writing the next shard.
        reserved_count = len(manifest.shard_sizes) + 1
    if not manifest.shard_sizes and not manifest.pending_shard_sizes:
        return Manifest(
            FORMAT_VERSION,
            spec,
            complete=False,
            shard_sizes=(),
            reserved_shard_count=reserved_count,
        )
    if manifest.spec != spec:
        labels = " with other labels" if manifest.spec.labels != spec.labels else ""
        raise UserError(
            f"{directory}: contains {manifest.spec.regions} regions per image from "
            f"{manifest.spec}, so {spec.regions} from {spec}{labels} cannot be added"
            f"{feature_compatibility.describe_recipe_difference(spec, manifest.spec)}"
        )
    return dataclasses.replace(
        manifest, format_version=FORMAT_VERSION, reserved_shard_count=reserved_count
    )
