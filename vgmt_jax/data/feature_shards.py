"""The files of a feature store's shard: its records, their names and their digests."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from vgmt_jax.data.image_names import NO_IMAGE
from vgmt_jax.errors import UserError
from vgmt_jax.paths import is_local, read_spans

DIGEST_BYTES = 16
UNKNOWN_DIGEST = bytes(DIGEST_BYTES)
# For each image: the digest of its record, and that of the file that it was extracted from.
DIGESTS = np.dtype([("record", f"V{DIGEST_BYTES}"), ("source", f"V{DIGEST_BYTES}")])
_REMOTE_THREADS = 32  # object storage has a high latency


class ShardPaths(NamedTuple):
    """The three files of a shard. Each has one entry per image, in the same order."""

    records: Path
    names: Path
    digests: Path  # absent from shards that format version 1 wrote


def get_shard_paths(directory: Path, shard: int) -> ShardPaths:
    """Returns the paths of the shard with index `shard` in the store `directory`."""
    stem = f"shard-{shard:05d}"
    return ShardPaths(*(directory / f"{stem}.{suffix}" for suffix in ("bin", "json", "digests")))


def compute_digest(content: bytes) -> bytes:
    """Returns the first `DIGEST_BYTES` bytes of the SHA-256 hash of `content`."""
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def map_shards[Result](
    directory: Path, function: Callable[[int], Result], shard_count: int
) -> list[Result]:
    """Calls `function` with each shard's index, concurrently if `directory` is remote."""
    with ThreadPoolExecutor(1 if is_local(directory) else _REMOTE_THREADS) as pool:
        return list(pool.map(function, range(shard_count)))


def read_names(directory: Path, shard_sizes: Sequence[int], record_dtype: np.dtype) -> list[str]:
    """Returns all image names, after checking each shard's length against `shard_sizes`."""

    def read_shard_names(shard: int) -> list[str]:
        paths, size = get_shard_paths(directory, shard), shard_sizes[shard]
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            names = msgspec.json.decode(paths.names.read_bytes(), type=list[str])
            if (len(names), paths.records.stat().st_size) == (size, size * record_dtype.itemsize):
                return names
        raise UserError(f"{paths.records}: this shard or its list of names is missing or truncated")

    names_by_shard = map_shards(directory, read_shard_names, len(shard_sizes))
    return list(itertools.chain.from_iterable(names_by_shard))


def read_records(
    directory: Path, shard_starts: np.ndarray, indices: np.ndarray, records: np.ndarray
) -> None:
    """Reads records into a buffer, with one read for each contiguous range within a shard.

    Args:
        directory: The store.
        shard_starts: [num_shards + 1], the index of each shard's first image, then the total.
        indices: [n], ascending image indices.
        records: [n], the output buffer. It is left unchanged where `indices` is `NO_IMAGE`.
    """
    shards = np.searchsorted(shard_starts, indices, side="right") - 1
    starts_range = np.ones(len(indices), bool)
    starts_range[1:] = (np.diff(indices) != 1) | (np.diff(shards) != 0)
    bounds = [*np.flatnonzero(starts_range & (indices != NO_IMAGE)), len(indices)]
    byte_offsets = (indices - shard_starts[shards]) * records.itemsize
    spans = []
    for start, stop in itertools.pairwise(bounds):
        path = get_shard_paths(directory, shards[start]).records
        spans.append((path, int(byte_offsets[start]), records[start:stop].view("u1").data))
    read_spans(spans)


def read_digests(paths: ShardPaths, size: int, record_dtype: np.dtype) -> np.ndarray:
    """Returns a shard's `DIGESTS`, [size]. A version 1 shard is read to compute them."""
    if paths.digests.exists():
        content = paths.digests.read_bytes()
        if len(content) != size * DIGESTS.itemsize:
            raise UserError(f"{paths.digests}: is not the digests of {size} records; move it away")
        return np.frombuffer(content, DIGESTS).copy()
    digests = np.zeros(size, DIGESTS)
    with paths.records.open("rb") as file:
        digests["record"] = [compute_digest(file.read(record_dtype.itemsize)) for _ in range(size)]
    return digests


def compute_shard_fingerprint(paths: ShardPaths) -> bytes:
    """Returns bytes that change with any record of the shard, without reading the records."""
    if paths.digests.exists():
        return compute_digest(paths.digests.read_bytes())
    return repr(paths.records.stat().st_mtime).encode()
