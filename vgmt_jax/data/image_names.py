"""Matches image names that may differ in directory, extension and letter case."""

import collections
import functools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from vgmt_jax.errors import UserError, format_list

NO_IMAGE = -1  # the image index of a sentence that has none
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
)

# These two match at the end of a name, which `_normalize_names` marks with a NUL.
_CAPTION_ID = re.compile(r"#(?<=[a-z]#)\d+(?=\0)")  # follows Ambiguous COCO's file names
_SUFFIX = re.compile(rf"\.({'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})(?=\0)")

# Bottom-up attention names an image by its COCO id, which COCO's file names pad to 12 digits.
_IMAGE_ID = re.compile(r"[1-9]\d*")
_COCO_STEM = re.compile(r"/(?:coco_(?:train|val|test)\d{4}_)?(?=\d{12}$)0+(\d+)")


class NameIndex:
    """An index from image names to their positions in a list.

    A query resolves by the first of these rules that has a match:

    1. The name is identical.
    2. One normalized path is a suffix of the other, or the query is the id in a COCO file name.
    3. The query is a COCO file name, and the name is its id.
    """

    def __init__(self, names: Sequence[str], origin: object) -> None:
        """Indexes `names`. `origin` identifies their source in error messages."""
        self._names, self._origin, self._keys = names, origin, _normalize_names(names)
        # Most stems are unique, so only repeated ones are given a list.
        self._first_index_by_stem: dict[str, int] = {}
        self._later_indices_by_stem = collections.defaultdict(list)
        for index, key in enumerate(self._keys):
            stem = key[key.rindex("/") :]
            if self._first_index_by_stem.setdefault(stem, index) != index:
                self._later_indices_by_stem[stem].append(index)

    def find(self, names: Sequence[str]) -> np.ndarray:
        """Returns each name's index or `NO_IMAGE`, int64 [len(names)].

        Raises:
            UserError: If a name matches more than one image.
        """
        indices = map(self._find_index, names, _normalize_names(names), strict=True)
        return np.fromiter(indices, np.int64, len(names))

    def _find_index(self, name: str, key: str) -> int:
        stem = key[key.rindex("/") :]
        candidates = self._get_candidates(stem)
        matches = [index for index in candidates if self._names[index] == name]
        if not matches:
            matches = [
                index
                for index in candidates
                if key.endswith(self._keys[index]) or self._keys[index].endswith(key)
            ]
            if _IMAGE_ID.fullmatch(name):
                matches += self._indices_by_coco_id.get(name, ())
        if not matches and (coco_match := _COCO_STEM.fullmatch(stem)):
            coco_id = coco_match[1]
            candidates = self._get_candidates(f"/{coco_id}")
            matches = [index for index in candidates if self._names[index] == coco_id]
        if len(matches) > 1:
            choices = format_list([self._names[index] for index in matches])
            raise UserError(f"{self._origin}: the image name {name!r} could mean {choices}")
        return matches[0] if matches else NO_IMAGE

    def _get_candidates(self, stem: str) -> list[int]:
        if stem not in self._first_index_by_stem:
            return []
        return [self._first_index_by_stem[stem], *self._later_indices_by_stem.get(stem, ())]

    @functools.cached_property
    def _indices_by_coco_id(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = collections.defaultdict(list)
        for stem in self._first_index_by_stem:
            if coco_match := _COCO_STEM.fullmatch(stem):
                indices[coco_match[1]] += self._get_candidates(stem)
        return indices


def escape_name(name: str) -> str:
    """Escapes NUL bytes, and the bytes of a file name that are not UTF-8."""
    content = name.encode(errors="surrogateescape")
    return content.decode(errors="backslashreplace").replace("\0", "\\x00")


def _normalize_names(names: Sequence[str]) -> list[str]:
    """Returns each name as a case-folded `/directory/stem`."""
    # There can be millions of names, so they are processed as one NUL-delimited string.
    text = "".join(f"/{name.strip()}\0" for name in names)
    text = unicodedata.normalize("NFC", text).casefold().replace("\\", "/").replace("/./", "/")
    keys = _SUFFIX.sub("", _CAPTION_ID.sub("", text)).split("\0")[:-1]
    if len(keys) != len(names):
        raise UserError("an image name contains a zero byte; save the names as UTF-8")
    return keys
