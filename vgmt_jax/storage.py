"""Atomic writes and versioned JSON records."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from vgmt_jax.errors import UserError
from vgmt_jax.paths import copy_file, is_local

_TEMPORARY_SUFFIX = ".vgmt-partial"  # reserved for temporary files and staging directories
_STORAGE_ERRNOS = (errno.EFBIG, errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.EACCES)


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file for writing, which replaces `path` only if the block succeeds."""
    if not is_local(path):  # a bucket exposes an object only when its upload is complete
        with tempfile.TemporaryDirectory() as temporary_directory:
            with Path(temporary_directory, "file").open("wb") as file:
                yield file
            copy_file(Path(temporary_directory, "file"), path)
        return
    if path.exists() and not path.is_file():  # a pipe or a device, which must not be replaced
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    temporary_path = path.with_name(get_temporary_name(path.name))
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):  # ENOSPC has no name
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def get_temporary_name(name: str) -> str:
    """Returns the name that a file called `name` has until it is completely written."""
    return f".{name}{_TEMPORARY_SUFFIX}"


def write_atomically(path: Path, content: bytes) -> None:
    """Writes `content` so that `path` is never seen partly written."""
    with open_atomically(path) as file:
        file.write(content)


def write_json(path: Path, record: object) -> None:
    """Atomically writes any value that msgspec can encode as indented JSON."""
    write_atomically(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def find_os_error(error: BaseException | None) -> OSError | None:
    """Returns the storage error, such as a full disk, in the cause chain of `error`, if any.

    Messages are searched too, because native libraries report the errno only as text.
    """
    while error is not None:
        if isinstance(error, OSError) and error.errno in _STORAGE_ERRNOS:
            return error
        for code in _STORAGE_ERRNOS:
            if os.strerror(code) in str(error):
                return OSError(code, os.strerror(code))
        error = error.__cause__ or error.__context__
    return None


class _VersionHeader(msgspec.Struct):
    format_version: int


def read_versioned[Record](path: Path, record_type: type[Record], newest_version: int) -> Record:
    """Reads a JSON file that has a `format_version`, and validates it.

    Args:
        path: The file.
        record_type: The type to decode to.
        newest_version: The highest `format_version` that the caller can read.

    Returns:
        The decoded record. Migrating an older version is left to the caller.

    Raises:
        UserError: The file is corrupt, or its version is above `newest_version`.
    """
    content = path.read_bytes()
    try:
        version = msgspec.json.decode(content, type=_VersionHeader).format_version
        if version > newest_version:
            raise UserError(
                f"{path}: format version {version} is newer than this release reads "
                f"({newest_version}); upgrade vgmt_jax"
            )
        return msgspec.json.decode(content, type=record_type)
    except msgspec.DecodeError as error:
        raise UserError(f"{path}: corrupt ({error})") from None
