"""The line-aligned files that `fetch` writes for a split, and their recorded checksums."""

import hashlib
import re
from collections.abc import Container, Mapping
from pathlib import Path

import msgspec

from vgmt_jax import storage
from vgmt_jax.errors import UserError

FORMAT_VERSION = 1
# File extensions that have the form of a language tag.
_OTHER_EXTENSIONS = ("tsv", "csv", "txt", "log", "bak", "md", "npy", "npz", "zip", "tar")


class _Checksums(msgspec.Struct):
    format_version: int
    sha256: dict[str, list[str]]  # by file name; two while a file is being replaced


def is_language_suffix(suffix: str) -> bool:
    """Returns whether a lowercase file extension, without its dot, is a language tag."""
    return bool(re.fullmatch(r"[a-z]{2,3}([-_]\w+)*", suffix)) and suffix not in _OTHER_EXTENSIONS


class SplitFiles:
    """Replaces `<split>.images` and `<split>.<language>` only if they are unmodified.

    Args:
        directory: The corpus directory.
        split: The name of the split.
        checksums_path: The JSON file that records the checksums of the written files.
    """

    def __init__(self, directory: Path, split: str, checksums_path: Path) -> None:
        self._directory = directory
        self._split = split
        self._checksums_path = checksums_path
        self._checksums: dict[str, list[str]] = {}
        if checksums_path.exists():
            stored = storage.read_versioned(checksums_path, _Checksums, FORMAT_VERSION)
            self._checksums = stored.sha256

    def check_ownership(self, expected: Mapping[str, bytes]) -> None:
        """Raises UserError unless each file named in `expected` is absent or unmodified.

        A file that has no recorded checksum is accepted if it has the `expected` content.
        """
        for path in self._list_files():
            name = _normalize_name(path)
            if name not in expected:
                continue
            accepted = [*self._checksums.get(name, []), _compute_checksum(expected[name])]
            checksum = _compute_checksum(path.read_bytes())
            if path.name != name or checksum not in accepted:
                raise UserError(
                    f"{path}: fetch did not write this file, or it was edited; move it, "
                    "or choose another --split or --output"
                )
            self._checksums[name] = [checksum]

    def check_no_translations(self, owned_names: Container[str]) -> None:
        """Raises UserError if the split has a file, other than `owned_names`, aligned with it."""
        for path in self._list_files():
            if _normalize_name(path) not in owned_names:
                raise UserError(
                    f"{path}: would not be aligned with the rows that fetch writes for "
                    f"{self._split}; move it, and translate the split again afterward"
                )

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        """Writes `contents`, by file name. After an interruption, both versions count as owned."""
        self.check_ownership(contents)
        paths = [self._directory / name for name in contents]
        if any(path.exists() and path.read_bytes() != contents[path.name] for path in paths):
            self.check_no_translations(contents)
        checksums = {name: [_compute_checksum(content)] for name, content in contents.items()}
        for name in contents:
            self._checksums[name] = self._checksums.get(name, []) + checksums[name]
        self.save_checksums()
        for path in paths:
            storage.write_atomically(path, contents[path.name])
        self._checksums |= checksums
        self.save_checksums()

    def save_checksums(self) -> None:
        """Writes the accepted checksums to `checksums_path`."""
        storage.write_json(self._checksums_path, _Checksums(FORMAT_VERSION, self._checksums))

    def _list_files(self) -> list[Path]:
        """Lists the files that `Corpus` reads for this split: in any letter case, or gzipped."""
        if not self._directory.exists():
            return []
        paths = []
        for path in sorted(self._directory.iterdir()):
            split, _, suffix = _normalize_name(path).partition(".")
            if split == self._split and (suffix == "images" or is_language_suffix(suffix)):
                paths.append(path)
        return paths


def _normalize_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
