"""Parallel corpora: a Multi30k checkout, or a directory of `<split>.<language>` files."""

import logging
import re
from pathlib import Path

from vgmt_jax.data import corpus_files
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.splits import MissingImages, Split, read_split
from vgmt_jax.errors import UserError, format_list

logger = logging.getLogger(__name__)


class Corpus:
    """The files of a corpus in one or two languages. File names match in any letter case.

    Attributes:
        languages: The source language and, optionally, the target language.
        directory: The directory of the text files; `data/task1/raw` in a Multi30k checkout.
    """

    def __init__(self, directory: Path, *languages: str) -> None:
        if not directory.is_dir():
            raise UserError(f"{directory}: no such directory")
        if len(set(languages)) < len(languages):
            raise UserError(f"the source and target languages are both {languages[0]!r}")
        self.languages = languages
        self._task1_directory = corpus_files.find_task1_directory(directory)
        self.directory = self._task1_directory / "raw" if self._task1_directory else directory
        self._files = corpus_files.index_files(self.directory)
        if self._task1_directory:
            for path in self._task1_directory.glob("image_splits/*.txt"):
                self._files[path.stem.lower(), "images"] = [path]

    def has_split(self, split: str) -> bool:
        """Returns whether `split` has a file for each language."""
        return all((split, language) in self._files for language in self.languages)

    def list_split_names(self) -> list[str]:
        """Returns the training, validation and test splits that exist in all languages."""
        splits = {split for split, _ in self._files if re.fullmatch("train|val|test.*", split)}
        return sorted(filter(self.has_split, splits))

    def list_test_names(self) -> list[str]:
        """Returns the test splits that exist in both languages, and warns of those in only one."""
        test_files = [(split, suffix) for split, suffix in self._files if split.startswith("test")]
        source_splits, target_splits = (
            {split for split, suffix in test_files if suffix == language}
            for language in self.languages
        )
        for split in sorted(source_splits ^ target_splits):
            logger.warning(
                "%s: %s is in only one of %s and %s", self.directory, split, *self.languages
            )
        return sorted(source_splits & target_splits)

    def read(self, name: str, store: FeatureStore | None, missing_images: MissingImages) -> Split:
        """Reads and validates the split `name`. See `read_split`."""
        paths = self.list_files(name, store, missing_images)
        return read_split(paths, self.languages, store, missing_images)

    def list_monolingual_files(self, language: str) -> list[Path]:
        """Returns `mono.<language>` if it exists, or else Multi30k's task 2 training captions."""
        if ("mono", language) in self._files:
            return [self._find_file("mono", language)]
        if self._task1_directory is None:
            return []
        return corpus_files.list_task2_files(self._task1_directory.parent / "task2", language)

    def list_files(
        self, name: str, store: FeatureStore | None, missing_images: MissingImages
    ) -> list[Path]:
        """Returns the files that `read` opens: one per language, then any list of image names."""
        paths = [self._find_file(name, language) for language in self.languages]
        if store is not None and ((name, "images") in self._files or missing_images == "error"):
            paths.append(self._find_file(name, "images"))
        return paths

    def describe_files(self) -> str:
        """Lists the splits that exist with their languages, for an error message."""
        suffixes_by_split: dict[str, list[str]] = {}
        for split, suffix in sorted(self._files):
            if re.fullmatch("train|val.*|dev|test.*", split):
                suffixes_by_split.setdefault(split, []).append(suffix)
        if not suffixes_by_split:
            names = [paths[0].name for paths in self._files.values()]
            return f"it has no split, only: {format_list(names, 6) or 'nothing'}"
        descriptions = [
            f"{split} ({', '.join(suffixes)})" for split, suffixes in suffixes_by_split.items()
        ]
        return f"it has {format_list(descriptions, 12)}"

    def _find_file(self, split: str, suffix: str) -> Path:
        if (split, suffix) not in self._files:
            name = f"{split}.{suffix}"
            raise UserError(
                f"{self.directory}: has no {name} or {name}.gz; {self.describe_files()}"
            )
        return corpus_files.choose_copy(self._files[split, suffix])
