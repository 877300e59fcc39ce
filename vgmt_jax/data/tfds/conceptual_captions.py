"""Conceptual Captions: captions and the URLs of their images, for `vgmt fetch`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from vgmt_jax.data.captions import read_links
from vgmt_jax.data.tfds.text_builder import TextBuilder

_FILES = {"train": "Train/GCC-training.tsv", "val": "Validation/GCC-1.1.0-Validation.tsv"}


class ConceptualCaptions(TextBuilder):
    """The splits `train` and `val`, with the text features `caption` and `url`."""

    UPSTREAM = "https://storage.googleapis.com/gcc-data"
    VERSION = tfds.core.Version("1.1.0")

    def _info(self) -> Any:
        return self.build_text_info(
            ["caption", "url"],
            description="3.3 million cleaned descriptions of web images (Sharma et al. 2018).",
            homepage="https://ai.google.com/research/ConceptualCaptions",
        )

    def _split_generators(self, download_manager: Any) -> dict[str, Iterator]:
        paths = self.fetch_files(_FILES.values(), download_manager)
        return {split: self._generate_examples(paths[name]) for split, name in _FILES.items()}

    def _generate_examples(self, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
        for link in read_links(path):
            yield link.line, {"caption": link.caption, "url": link.url}
