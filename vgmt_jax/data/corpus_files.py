"""Locates a corpus's files, in a plain directory or in a Multi30k checkout."""

import re
from collections.abc import Sequence
from pathlib import Path

from vgmt_jax.errors import UserError
from vgmt_jax.text_files import read_aligned


def parse_file_name(path: Path) -> tuple[str, str]:
    """Returns the lowercase (split, suffix) of `<split>.<suffix>[.gz]`."""
    split, _, suffix = path.name.lower().removesuffix(".gz").rpartition(".")
    return split, suffix


def index_files(directory: Path) -> dict[tuple[str, str], list[Path]]:
    """Groups files by (split, suffix). A group's files differ in letter case or compression."""
    files: dict[tuple[str, str], list[Path]] = {}
    for path in sorted(directory.iterdir()):
        files.setdefault(parse_file_name(path), []).append(path)
    return files


def choose_copy(paths: Sequence[Path]) -> Path:
    """Returns one of several copies of a file, and raises `UserError` if their lines differ."""
    if len(paths) > 1 and len({tuple(lines) for lines in read_aligned(paths)}) > 1:
        raise UserError(f"{paths[0]} and {paths[1]} differ; keep one of them")
    return paths[0]


def find_task1_directory(directory: Path) -> Path | None:
    """Returns Multi30k's `task1`, given a checkout, its `data` or `task1` itself; else None."""
    for candidate in (directory / "data/task1", directory / "task1", directory):
        if (candidate / "raw").is_dir() and (candidate / "image_splits").is_dir():
            return candidate
    return None


def list_task2_files(directory: Path, language: str) -> list[Path]:
    """Returns the training captions in Multi30k's `task2`. Each file has one line per image."""
    if not (directory / "raw").is_dir():
        return []
    return [
        choose_copy(paths)
        for (split, suffix), paths in sorted(index_files(directory / "raw").items())
        if suffix == language and re.fullmatch(r"train\.\d", split)
    ]
