"""The base class of the TFDS builders, which fetches text files and verifies their checksums."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import tensorflow_datasets as tfds

from vgmt_jax.errors import UserError
from vgmt_jax.paths import as_path, remove_file
from vgmt_jax.text_files import encode_lines, read_lines


class TextBuilder(tfds.core.GeneratorBasedBuilder):
    """A builder of text files from a URL or a local directory.

    Attributes:
        UPSTREAM: The base URL of the published files.
        origin: The base URL or the directory that this builder reads.
    """

    UPSTREAM: ClassVar[str]

    def __init__(self, *, origin: str = "", **kwargs: Any) -> None:
        """Creates a builder.

        Args:
            origin: A directory or a mirror's URL with the layout of `UPSTREAM`, the default.
            **kwargs: The arguments of `tfds.core.DatasetBuilder`.
        """
        self.origin = origin or self.UPSTREAM
        self._unverified_downloads: set[Path] = set()
        super().__init__(**kwargs)

    @property
    def is_remote(self) -> bool:
        """Whether `origin` is an HTTP URL."""
        return self.origin.startswith(("http://", "https://"))

    def fetch_files(self, names: Iterable[str], download_manager: Any) -> dict[str, Path]:
        """Returns the path of each file in `names`, downloading it if `origin` is a URL.

        Raises:
            UserError: If a file has a known checksum, and does not match it.
        """
        locations = {name: f"{self.origin}/{name}" for name in names}
        fetched = download_manager.download(locations) if self.is_remote else locations
        paths = {name: as_path(str(fetched[name])) for name in locations}
        if self.is_remote:
            self._unverified_downloads.update(paths.values())
        checksums = read_checksums()
        for name in sorted(paths.keys() & checksums.keys()):
            if compute_checksum(paths[name]) != checksums[name]:
                raise UserError(
                    f"{locations[name]}: is not the published file; its checksum differs"
                )
            self._unverified_downloads.discard(paths[name])
        return paths

    def _download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        """Evicts unusable downloads from TFDS's cache, so that a rerun downloads them again."""
        try:
            super()._download_and_prepare(*args, **kwargs)
        except UserError:
            for path in self._unverified_downloads:
                remove_file(path)
                remove_file(path.with_name(f"{path.name}.INFO"))
            raise

    def build_text_info(self, fields: Iterable[str], **metadata: str) -> Any:
        """Returns the `DatasetInfo` of an unshuffled dataset whose `fields` are all text."""
        features = tfds.features.FeaturesDict({field: tfds.features.Text() for field in fields})
        return tfds.core.DatasetInfo(
            builder=self, features=features, disable_shuffling=True, **metadata
        )


def read_checksums() -> dict[str, str]:
    """Returns the checksums of the published files, by path relative to `UPSTREAM`."""
    lines = read_lines(Path(__file__).with_name("checksums"))
    return {name: digest for digest, name in map(str.split, lines)}


def compute_checksum(path: Path) -> str:
    """Returns the SHA-256 of a file's lines, which ignores compression and line endings."""
    return hashlib.sha256(encode_lines(read_lines(path))).hexdigest()
