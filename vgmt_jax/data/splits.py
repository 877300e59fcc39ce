"""A split of a corpus: aligned sentences and their images."""

import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np

from vgmt_jax.data import corpus_files
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.image_names import NO_IMAGE
from vgmt_jax.errors import UserError, format_list
from vgmt_jax.text_files import align_lines, encode_lines, normalize_text, read_aligned, read_lines
from vgmt_jax.tokenization.tokenizer import Spans, Tokenizer

logger = logging.getLogger(__name__)

# The policy for a sentence whose image is not in the store. It is not a `type` alias, because
# `typing.get_args` must return its values.
MissingImages = Literal["error", "skip", "text_only"]


@dataclasses.dataclass(frozen=True)
class Split:
    """Aligned sentences in one or two languages, and their images.

    Attributes:
        origin: The source language's file.
        text: The normalized sentences by language, the source language first.
        image_indices: [num_sentences], indices into `store`, or `NO_IMAGE`.
        line_numbers: [num_sentences], each sentence's line in the files, counted from 1.
        store: The feature store, or None if images are not used.
        skipped: The number of lines that were omitted because their image is missing.
        masked_spans: The character spans of each source sentence that are encoded as `MASK`.
    """

    origin: Path
    text: dict[str, list[str]]
    image_indices: np.ndarray
    line_numbers: np.ndarray
    store: FeatureStore | None = None
    skipped: int = 0
    masked_spans: Spans | None = None

    def __len__(self) -> int:
        return len(self.line_numbers)

    @property
    def name(self) -> str:
        """The split's name, such as `train` or `test_2016_flickr`."""
        return corpus_files.parse_file_name(self.origin)[0]

    @property
    def source(self) -> list[str]:
        """The sentences of the first language."""
        return next(iter(self.text.values()))

    @property
    def target(self) -> list[str]:
        """The sentences of the second language."""
        return list(self.text.values())[1]

    @property
    def has_image(self) -> np.ndarray:
        """Whether each sentence has an image, bool [num_sentences]."""
        return self.image_indices != NO_IMAGE

    def encode(
        self, tokenizer: Tokenizer, side: int = 0, chunk: slice = slice(None)
    ) -> list[list[int]]:
        """Returns the token ids of a `chunk` of the source (`side=0`) or the target (`side=1`)."""
        language = list(self.text)[side]
        masked_spans = None
        if self.masked_spans and side == 0:
            masked_spans = self.masked_spans[chunk]
        return tokenizer.encode(self.text[language][chunk], language, masked_spans)

    def select(self, mask: np.ndarray) -> Self:
        """Returns the sentences for which `mask`, bool [num_sentences], is True."""
        masked_spans = self.masked_spans
        if masked_spans:
            masked_spans = list(itertools.compress(masked_spans, mask))
        text = {
            language: list(itertools.compress(sentences, mask))
            for language, sentences in self.text.items()
        }
        return dataclasses.replace(
            self,
            text=text,
            image_indices=self.image_indices[mask],
            line_numbers=self.line_numbers[mask],
            masked_spans=masked_spans,
        )

    def select_with_images(self) -> Self:
        """Returns the sentences that have an image, and adds the others to `skipped`."""
        selected = self.select(self.has_image)
        return dataclasses.replace(selected, skipped=self.skipped + len(self) - len(selected))

    def get_counts(self) -> dict[str, int]:
        """Returns the sentence counts that apply to this split, under their stored JSON keys."""
        counts = {"sentences": len(self)}
        if self.store is not None:
            counts["with_picture"] = int(self.has_image.sum())
        if self.skipped:
            counts["skipped"] = self.skipped
        return counts

    def read_aligned_lines(self, path: Path) -> list[str]:
        """Reads a file that is line-aligned with `origin`, and returns each sentence's line."""
        placeholder_lines = ["text"] * (len(self) + self.skipped)
        lines, _ = align_lines([read_lines(path), placeholder_lines], [path, self.origin])
        return [lines[line_number - 1] for line_number in self.line_numbers]

    def scatter_to_lines(self, translations: Sequence[str]) -> list[str]:
        """Aligns one string per sentence with `origin`, with a blank line for each skipped one."""
        by_line_number = dict(zip(self.line_numbers.tolist(), translations, strict=True))
        line_count = len(self) + self.skipped
        return [by_line_number.get(line_number, "") for line_number in range(1, line_count + 1)]

    def compute_checksum(self) -> str:
        """Returns a digest of the text, masks, image names and a sample of the features.

        It does not depend on the location or the layout of the files.
        """
        digest = hashlib.sha256()
        for sentences in self.text.values():
            digest.update(encode_lines(sentences))
        if self.masked_spans:
            digest.update(repr([list(map(tuple, spans)) for spans in self.masked_spans]).encode())
        if self.store is not None:
            image_indices = self.image_indices[self.has_image]
            digest.update(self.has_image.tobytes())
            digest.update(encode_lines([self.store.names[index] for index in image_indices]))
            sample_indices = image_indices[:: len(image_indices) // 16 + 1]
            digest.update(self.store.lookup(sample_indices).features.tobytes())
        return digest.hexdigest()[:16]


def read_split(
    paths: Sequence[Path],
    languages: Sequence[str],
    store: FeatureStore | None,
    missing_images: MissingImages,
) -> Split:
    """Reads a split from line-aligned files.

    Args:
        paths: One file per language, optionally followed by a file of image names.
        languages: The language of each text file.
        store: The store in which to find the images. With None, image names are ignored.
        missing_images: The policy for an image that is not in `store`.

    Raises:
        UserError: If the files differ in length, or a sentence is empty.
    """
    files = read_aligned(paths)
    text = {}
    for language, path, lines in zip(languages, paths, files, strict=False):
        sentences = [normalize_text(line) for line in lines]
        if not sentences or "" in sentences:
            line_number = sentences.index("") + 1 if sentences else 1
            raise UserError(f"{path}, line {line_number}: the sentence is empty")
        text[language] = sentences
    names = files[-1] if len(paths) > len(languages) else [""] * len(files[0])
    return make_split(paths[0], text, names, paths[-1], store, missing_images)


def make_split(
    origin: Path,
    text: dict[str, list[str]],
    names: Sequence[str],
    names_origin: Path,
    store: FeatureStore | None,
    missing_images: MissingImages,
) -> Split:
    """Builds a split from sentences and image names that are in memory.

    Args:
        origin: The file of the source sentences.
        text: The normalized sentences by language, the source language first.
        names: Each sentence's image name; an empty string for none.
        names_origin: The file of `names`, for error messages.
        store: The store in which to find the images. With None, no sentence has an image.
        missing_images: The policy for an image that is not in `store`.
    """
    line_numbers = np.arange(1, len(names) + 1)
    if store is None:
        return Split(origin, text, np.full(len(names), NO_IMAGE), line_numbers)
    image_indices = find_images(names, store, missing_images, names_origin)
    split = Split(origin, text, image_indices, line_numbers, store)
    return split.select_with_images() if missing_images == "skip" else split


def find_images(
    names: Sequence[str],
    store: FeatureStore,
    missing_images: MissingImages,
    origin: object,
    is_required: np.ndarray | bool = True,
) -> np.ndarray:
    """Returns each name's index in `store` or `NO_IMAGE`, [len(names)].

    Args:
        names: Each sentence's image name.
        store: The store to search.
        missing_images: The policy for an image that is not in `store`.
        origin: The source of `names`, for messages.
        is_required: bool [len(names)]. An image is reported as missing only where this is True.
    """
    image_indices = store.index.find(names)
    is_missing = (image_indices == NO_IMAGE) & is_required
    check_missing_images(names, is_missing, missing_images, origin, store.directory)
    return image_indices


def check_missing_images(
    names: Sequence[str],
    is_missing: np.ndarray,
    missing_images: MissingImages,
    origin: object,
    directory: object,
) -> None:
    """Reports missing images: with `UserError` under the policy `error`, and otherwise in the log.

    Args:
        names: Each sentence's image name.
        is_missing: bool [len(names)].
        missing_images: The policy.
        origin: The source of `names`, for messages.
        directory: The store or image directory that was searched, for messages.
    """
    indices = np.flatnonzero(is_missing)
    if not len(indices):
        return
    if missing_images == "error":
        first_names = format_list([names[index] or "(blank)" for index in indices[:4]])
        raise UserError(
            f"{origin}, line {indices[0] + 1}: {len(indices)} of {len(names)} images are not in "
            f"{directory} ({first_names}); add them, or set missing_images to skip or text_only"
        )
    action = "skipped" if missing_images == "skip" else "used as text only"
    logger.info("%s: %d of %d have no image, %s", origin, len(indices), len(names), action)
