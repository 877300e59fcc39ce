"""A stage's encoded training examples, cached in the work directory for a resumed run.

If the cache is missing, truncated, or made from other files, the examples are encoded again.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import safetensors.numpy

from vgmt_jax import __version__, distributed, storage
from vgmt_jax.data.examples import Examples, RaggedTokens

_SLICE_FIELDS = ("starts", "lengths", "languages")  # of `RaggedTokens`; all share one `ids` array


class EncodedCorpus(NamedTuple):
    """A stage's training examples, and what encoding found out about its text."""

    examples: Examples
    num_too_long: int  # the number of examples left out for their length
    max_sentences: int = 1  # the largest number of sentences that is common in a source line


class _Header(msgspec.Struct):
    fingerprint: str
    release: str
    array_bytes: int
    segments_per_side: list[int]
    num_too_long: int
    max_sentences: int


def load_or_encode(
    path: Path, fingerprint: str, encode: Callable[[], EncodedCorpus]
) -> EncodedCorpus:
    """Returns the cached result of `encode`, which the main process calls if the cache is stale.

    Args:
        path: The cache files' path without a suffix.
        fingerprint: Identifies the inputs of `encode`. An empty one never matches.
        encode: Encodes the corpus.
    """

    def refresh() -> None:
        if not is_current(path, fingerprint):
            _save(path, fingerprint, encode())

    distributed.run_on_main_process(refresh)
    header = _read_header(path)
    arrays = safetensors.numpy.load(path.with_suffix(".safetensors").read_bytes())
    segments = (
        RaggedTokens(arrays["ids"], *(arrays[f"{index}/{field}"] for field in _SLICE_FIELDS))
        for index in range(sum(header.segments_per_side))
    )
    sides = tuple(tuple(next(segments) for _ in range(count)) for count in header.segments_per_side)
    examples = Examples(sides, arrays["image_indices"])
    return EncodedCorpus(examples, header.num_too_long, header.max_sentences)


def is_current(path: Path, fingerprint: str) -> bool:
    """Returns whether this release cached the examples of `fingerprint` at `path`."""
    try:
        header = _read_header(path)
        array_bytes = path.with_suffix(".safetensors").stat().st_size
    except FileNotFoundError, msgspec.DecodeError:
        return False
    stored = (header.fingerprint, header.release, header.array_bytes)
    return bool(fingerprint) and stored == (fingerprint, __version__, array_bytes)


def invalidate(path: Path) -> None:
    """Makes the cache at `path` stale."""
    path.with_suffix(".json").unlink(missing_ok=True)


def _read_header(path: Path) -> _Header:
    return msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=_Header)


def _save(path: Path, fingerprint: str, corpus: EncodedCorpus) -> None:
    sides = corpus.examples.sides
    arrays = {"image_indices": corpus.examples.image_indices, "ids": sides[0][0].ids}
    for index, segment in enumerate(segment for side in sides for segment in side):
        arrays |= {f"{index}/{field}": getattr(segment, field) for field in _SLICE_FIELDS}
    content = safetensors.numpy.save(arrays)
    header = _Header(
        fingerprint=fingerprint,
        release=__version__,
        array_bytes=len(content),
        segments_per_side=[len(side) for side in sides],
        num_too_long=corpus.num_too_long,
        max_sentences=corpus.max_sentences,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    invalidate(path)
    storage.write_atomically(path.with_suffix(".safetensors"), content)
    storage.write_json(path.with_suffix(".json"), header)
