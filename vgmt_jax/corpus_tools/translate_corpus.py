"""Adds a second language to a corpus directory by machine translation."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

from vgmt_jax import output_safety, storage
from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.splits import Split
from vgmt_jax.errors import UserError, format_list, require_extra
from vgmt_jax.paths import as_path
from vgmt_jax.progress import create_progress_bar
from vgmt_jax.text_files import encode_lines, read_lines

logger = logging.getLogger(__name__)

# Maps (lines, their file, their line numbers) to translations. The last two are for messages.
type TranslateFunction = Callable[[list[str], Path, range], list[str]]

_CHUNK_PATTERN = "[0-9a-f]" * 64  # a SHA-256 digest
_CHUNK_SIZE = 2000  # lines; an interruption loses at most one chunk


def translate_corpus(
    data: str | Path,
    model: str | Path,
    *,
    source: str = "en",
    target: str = "de",
    beam: int | None = None,
) -> list[Path]:
    """Writes `<split>.<target>` for each split that has none. A repeated call resumes.

    A line whose translation is empty is copied, with a warning, so the files stay aligned.

    Args:
        data: A corpus directory that has `<split>.<source>` files.
        model: A text-only model directory, or the name or directory of a Hugging Face model.
        source: The tag of the language to translate from.
        target: The tag of the language to translate to.
        beam: The beam size. 1 is greedy search, and None is the model's default.

    Returns:
        The paths of the files that were written.

    Raises:
        UserError: `model` needs images or does not translate `source` to `target`, or an
            existing translation is not aligned with its source.
    """
    source, target = source.lower(), target.lower()
    if beam is not None and beam < 1:
        raise UserError(f"beam={beam} must be positive")
    if (as_path(model) / "model.json").exists():
        translate, model_key = _load_model_directory(model, source, target, beam)
    else:
        with require_extra("torch"):
            from vgmt_jax.corpus_tools.hub_translator import HubTranslator

        translate = HubTranslator(str(model), source, target, beam)
        model_key = f"{model} {source}-{target}"
    return translate_splits(as_path(data), source, target, translate, f"{model_key} {beam}")


def _load_model_directory(
    directory: str | Path, source: str, target: str, beam: int | None
) -> tuple[TranslateFunction, str]:
    """Returns the model's translate function and its checksum."""
    from vgmt_jax.decoding.translator import Translator  # a Hugging Face model needs no JAX

    translator = Translator.load(directory, beam=beam)
    metadata = translator.metadata
    if (metadata.source, metadata.target) != (source, target):
        raise UserError(
            f"{directory}: translates {metadata.source} to {metadata.target}, "
            f"not source={source} to target={target}"
        )
    if translator.model.sees_pictures:
        raise UserError(f"{directory}: needs images; use a text-only model")

    def translate(lines: list[str], path: Path, line_numbers: range) -> list[str]:
        split = translator.make_split(lines, origins=(path, ""), first_line=line_numbers.start)
        return translator.translate_split(split)

    return translate, translator.trained.compute_checksum()


def translate_splits(
    directory: Path, source: str, target: str, translate: TranslateFunction, cache_key: str
) -> list[Path]:
    """Does the work of `translate_corpus` with any translate function.

    Args:
        directory: The corpus directory.
        source: The tag of the language to translate from.
        target: The tag of the language to translate to.
        translate: Called once per chunk of lines.
        cache_key: Identifies `translate`. An interrupted call is resumed only with an equal key.

    Returns:
        The paths of the files that were written.
    """
    corpus, parallel_corpus = Corpus(directory, source), Corpus(directory, source, target)
    if not corpus.list_split_names():
        raise UserError(
            f"{directory}: has no train.{source}, val.{source} or test set; "
            f"{corpus.describe_files()}"
        )
    written_paths = []
    for name in corpus.list_split_names():
        if parallel_corpus.has_split(name):
            parallel_corpus.read(name, None, "error")  # rejects files that are no longer aligned
            logger.info("%s.%s exists, and is kept", name, target)
            continue
        split = corpus.read(name, None, "error")
        chunk_directory = corpus.directory / f".{name}-{target}"
        translations = _translate_in_chunks(split, translate, cache_key, chunk_directory)
        path = corpus.directory / f"{name}.{target}"
        storage.write_atomically(path, encode_lines(_fill_empty_translations(translations, split)))
        output_safety.remove_owned(chunk_directory, [_CHUNK_PATTERN])
        written_paths.append(path)
    return written_paths


def _translate_in_chunks(
    split: Split, translate: TranslateFunction, cache_key: str, chunk_directory: Path
) -> list[str]:
    """Caches each chunk under a hash of its text and `cache_key`, so no stale chunk is reused."""
    chunk_directory.mkdir(exist_ok=True)
    translations: list[str] = []
    with create_progress_bar(split.name, len(split), "sentence") as bar:
        for start in range(0, len(split), _CHUNK_SIZE):
            chunk = split.source[start : start + _CHUNK_SIZE]
            path = chunk_directory / hashlib.sha256(encode_lines([cache_key, *chunk])).hexdigest()
            if not path.exists():
                line_numbers = range(start + 1, start + len(chunk) + 1)
                chunk_translations = translate(chunk, split.origin, line_numbers)
                storage.write_atomically(path, encode_lines(chunk_translations))
            translations += read_lines(path)
            bar.update(len(chunk))
    return translations


def _fill_empty_translations(translations: list[str], split: Split) -> list[str]:
    """Replaces each empty translation with its source line, and warns."""
    empty_lines = [number for number, text in enumerate(translations, 1) if not text]
    if empty_lines:
        message = "%s: %d lines have an empty translation, and are copied: line %s"
        logger.warning(message, split.origin, len(empty_lines), format_list(empty_lines))
    return [
        translation or source
        for translation, source in zip(translations, split.source, strict=True)
    ]
