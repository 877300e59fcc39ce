"""Resolves `tfds:<name>` to a cache directory, into which the corpus is downloaded once."""

from pathlib import Path

import filelock
import platformdirs

from vgmt_jax import output_safety
from vgmt_jax.errors import UserError
from vgmt_jax.paths import as_path

_PREFIX = "tfds:"
_MULTI30K = "multi30k"
_CAPTION_CORPORA = ("conceptual_captions", "coco_captions")


def is_tfds_name(value: object) -> bool:
    """Returns whether `value` has the form `tfds:<name>`."""
    return str(value).startswith(_PREFIX)


def get_cache_directory() -> Path:
    """Returns the parent directory of all downloaded corpora."""
    return platformdirs.user_cache_path("vgmt_jax") / "corpora"


def find_corpus(location: str | Path, *languages: str) -> Path:
    """Returns a corpus's directory, downloading a public corpus on first use.

    Args:
        location: A path, which is returned as it is, or `tfds:<name>`.
        *languages: The two languages of a parallel corpus. `tfds:multi30k` requires them.
    """
    if not is_tfds_name(location):
        return as_path(location)
    name = str(location).removeprefix(_PREFIX)
    valid_names = (_MULTI30K, *_CAPTION_CORPORA) if languages else _CAPTION_CORPORA
    if name not in valid_names:
        raise UserError(f"{location}: here, a TFDS corpus is one of {', '.join(valid_names)}")
    config_names = ["-".join(sorted(languages))] if name == _MULTI30K else []
    directory = get_cache_directory() / "-".join([name, *config_names])
    directory.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{directory}.lock"):  # several hosts may use the same file system
        if not directory.exists():
            from vgmt_jax.data.tfds import plain_files  # imports TensorFlow

            write_corpus = getattr(plain_files, f"write_{name}")
            with output_safety.create_directory_atomically(
                directory, "", overwrite=False
            ) as staging:
                write_corpus(staging, *config_names)
    return directory
