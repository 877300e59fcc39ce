"""Monolingual caption corpora: COCO's JSON, Multi30k's task 2, and TSV files of image URLs."""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from vgmt_jax.data.corpus_files import list_task2_files
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.splits import MissingImages, Split, make_split, read_split
from vgmt_jax.errors import UserError
from vgmt_jax.text_files import normalize_text, open_bytes, read_lines

_VALIDATION_FRACTION, _MAX_VALIDATION_IMAGES = 0.05, 500
_CAPTION_COLUMNS = ("caption", "text", "title", "description", "sentence", "alt_text")
_URL_COLUMNS = ("url", "image_url", "link", "address", "image")
_QUOTED_FIELD = re.compile(r'"((?:[^"]|"")*)"(?=\t|$)')
_TASK2_IMAGE_LIST = "image_splits/train_images.txt"


class _CocoImage(msgspec.Struct):
    id: int
    file_name: str


class _CocoCaption(msgspec.Struct):
    image_id: int
    caption: str


class _CocoFile(msgspec.Struct):
    images: list[_CocoImage]
    annotations: list[_CocoCaption]


class Link(NamedTuple):
    """A caption and the URL of its image, with their line number in a TSV file."""

    line: int
    caption: str
    url: str


def read_links(path: Path) -> list[Link]:
    """Reads a TSV file of captions and URLs.

    Without a header row, the file must have exactly those two columns, in that order.
    """
    links: list[Link] = []
    caption_index, url_index, column_count = 0, 1, 2
    for line_number, line in enumerate(read_lines(path), 1):
        if not line:
            continue
        fields = _split_fields(line)
        header = None if links else _parse_header(fields)
        if header:
            (caption_index, url_index), column_count = header, len(fields)
            continue
        if len(fields) != column_count:
            raise UserError(
                f"{path}, line {line_number}: has {len(fields)} columns, not {column_count}; "
                "expected a caption, a tab and a URL, or a header that names `caption` and `url`"
            )
        caption, url = normalize_text(fields[caption_index]), fields[url_index].strip()
        is_swapped = caption.startswith(("http://", "https://")) and "://" not in url
        if not caption or is_swapped:
            raise UserError(f"{path}, line {line_number}: expected a caption, a tab and a URL")
        links.append(Link(line_number, caption, url))
    return links


def _split_fields(line: str) -> list[str]:
    """Splits at tabs, unquoting only fields that are valid CSV. `csv` would drop other quotes."""
    fields, start = [], 0
    while start <= len(line):
        if quoted := _QUOTED_FIELD.match(line, start):
            fields.append(quoted[1].replace('""', '"'))
            start = quoted.end() + 1
        else:
            fields.append(line[start:].partition("\t")[0])
            start += len(fields[-1]) + 1
    return fields


def _parse_header(fields: list[str]) -> tuple[int, int] | None:
    """Returns the indices of the caption and URL columns, or None if `fields` is not a header."""
    names = [field.strip().lower() for field in fields]
    caption_indices = [names.index(name) for name in _CAPTION_COLUMNS if name in names]
    url_indices = [names.index(name) for name in _URL_COLUMNS if name in names]
    if not caption_indices or not url_indices or "://" in "".join(names):
        return None
    return caption_indices[0], url_indices[0]


def is_caption_corpus(path: Path) -> bool:
    """Returns whether `path` is a COCO captions file or Multi30k's `task2` directory."""
    return _is_coco(path) or (path / _TASK2_IMAGE_LIST).exists()


def read_captions(
    path: Path, language: str, store: FeatureStore, missing_images: MissingImages
) -> tuple[Split, Split]:
    """Reads a caption corpus, and holds out some of its images for validation.

    Args:
        path: A COCO captions file or Multi30k's `task2` directory.
        language: The language of the captions.
        store: The store in which to find the images.
        missing_images: The policy for an image that is not in `store`. `text_only` acts as
            `skip`, because a caption without its image is not a training example.

    Returns:
        (train, validation).
    """
    if missing_images != "error":
        missing_images = "skip"
    if _is_coco(path):
        return _split_train_validation(_read_coco(path, language, store, missing_images))
    caption_paths = list_task2_files(path, language)
    if not caption_paths:
        raise UserError(f"{path / 'raw'}: has no train.1.{language}")
    splits = [
        read_split([caption_path, path / _TASK2_IMAGE_LIST], [language], store, missing_images)
        for caption_path in caption_paths
    ]
    return _split_train_validation(_concatenate_splits(splits))


def _is_coco(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(".json")


def _read_coco(
    path: Path, language: str, store: FeatureStore, missing_images: MissingImages
) -> Split:
    """Reads COCO's format. A caption's line number is its 1-based index in `annotations`."""
    with open_bytes(path) as file:
        content = file.read()
    try:
        coco = msgspec.json.decode(content.decode("utf-8-sig"), type=_CocoFile)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: not COCO's caption format ({error})") from None
    file_names = {image.id: image.file_name for image in coco.images}
    captions = [normalize_text(annotation.caption) for annotation in coco.annotations]
    if "" in captions:
        raise UserError(f"{path}, annotation {captions.index('') + 1}: the caption is empty")
    names = [file_names.get(annotation.image_id, "") for annotation in coco.annotations]
    return make_split(path, {language: captions}, names, path, store, missing_images)


def _concatenate_splits(splits: list[Split]) -> Split:
    (language,) = splits[0].text
    return dataclasses.replace(
        splits[0],
        text={language: [caption for split in splits for caption in split.source]},
        image_indices=np.concatenate([split.image_indices for split in splits]),
        line_numbers=np.concatenate([split.line_numbers for split in splits]),
    )


def _split_train_validation(split: Split) -> tuple[Split, Split]:
    """Holds out all captions of the last images in the file, so that no image is in both sets."""
    image_indices = list(dict.fromkeys(split.image_indices.tolist()))
    count = min(_MAX_VALIDATION_IMAGES, max(1, round(_VALIDATION_FRACTION * len(image_indices))))
    is_validation = np.isin(split.image_indices, image_indices[-count:])
    return split.select(~is_validation), split.select(is_validation)
