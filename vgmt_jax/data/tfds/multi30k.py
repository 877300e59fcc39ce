"""Multi30k's task 1. A config is a pair of languages, in alphabetical order, such as `de-en`."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from vgmt_jax.data.tfds.text_builder import TextBuilder
from vgmt_jax.paths import as_path
from vgmt_jax.text_files import read_aligned

_LANGUAGES = ("cs", "de", "en", "fr")
_LANGUAGES_BY_SPLIT = {
    "train": _LANGUAGES,
    "val": _LANGUAGES,
    "test_2016_flickr": _LANGUAGES,
    "test_2017_flickr": _LANGUAGES[1:],
    "test_2017_mscoco": _LANGUAGES[1:],
    "test_2018_flickr": _LANGUAGES,
}


class Multi30k(TextBuilder):
    """Has one text feature for each language of the config, and `images` for the image name."""

    UPSTREAM = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d"
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = [
        tfds.core.BuilderConfig(name="-".join(pair))
        for pair in itertools.combinations(_LANGUAGES, 2)
    ]

    def _info(self) -> Any:
        return self.build_text_info(
            [*self.builder_config.name.split("-"), "images"],
            description="Translated captions of Flickr30k's images (Elliott et al. 2016).",
            homepage="https://github.com/multi30k/dataset",
            license="For non-commercial research",
        )

    def _split_generators(self, download_manager: Any) -> dict[str, Iterator]:
        languages = self.builder_config.name.split("-")
        files_by_split = {}
        for split, split_languages in _LANGUAGES_BY_SPLIT.items():
            if not set(languages) <= set(split_languages):
                continue
            files = {language: f"data/task1/raw/{split}.{language}.gz" for language in languages}
            files["images"] = f"data/task1/image_splits/{split}.txt"
            is_optional = split.startswith("test") and not self.is_remote  # in a local checkout
            if not is_optional or (as_path(self.origin) / files["images"]).exists():
                files_by_split[split] = files
        names = [name for files in files_by_split.values() for name in files.values()]
        paths = self.fetch_files(names, download_manager)
        return {
            split: self._generate_examples({field: paths[name] for field, name in files.items()})
            for split, files in files_by_split.items()
        }

    def _generate_examples(self, paths: dict[str, Path]) -> Iterator[tuple[int, dict[str, str]]]:
        for index, values in enumerate(zip(*read_aligned([*paths.values()]), strict=True)):
            yield index, dict(zip(paths, values, strict=True))
