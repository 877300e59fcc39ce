"""File operations that work on both local paths and remote ones, such as `gs://` URLs."""

import errno
import functools
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from vgmt_jax.errors import UserError, require_extra

_BUCKET_PROTOCOLS = ("gs", "gcs", "s3", "s3a", "az", "abfs", "abfss")


class BucketError(OSError):
    """A request to a bucket failed. It says nothing about the content of the file."""


def as_path(location: str | Path) -> Path:
    """Converts a local path or an fsspec URL, such as `gs://bucket/runs/a`, to a path object.

    A URL gives a `UPath`, which has the interface of `Path` but is not an instance of it. In a
    bucket, a failed request raises `OSError`, and `mkdir` never creates the bucket.
    """
    if not isinstance(location, str):
        return location
    if "://" not in location:
        return Path(location).expanduser()
    from upath import UPath  # slow to import

    try:
        path = UPath(location, use_listings_cache=False)  # other hosts write there too
    except ValueError as error:
        raise UserError(f"{location}: {error}") from None
    if path.protocol in ("gs", "gcs"):
        with require_extra("gcs"):
            import gcsfs  # noqa: F401
    if path.protocol in _BUCKET_PROTOCOLS:
        path = _create_bucket_path_class()(location, protocol=path.protocol, **path.storage_options)
    return cast(Path, path)


@functools.cache
def _create_bucket_path_class() -> Any:
    """Defines the class on first use, because its base is slow to import."""
    from upath.implementations.cloud import CloudPath

    class BucketPath(CloudPath):
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return object.__new__(cls)  # `UPath.__new__` would select the protocol's class

        def __reduce__(self) -> Any:
            return as_path, (str(self),)

        @classmethod
        def _fs_factory(cls, urlpath: str, protocol: str, storage_options: Any) -> Any:
            create = _convert_errors(super()._fs_factory, urlpath)
            return _BucketFileSystem(create(urlpath, protocol, storage_options), protocol)

    return BucketPath


class _BucketFileSystem:
    """A proxy of an fsspec file system that converts its errors, and creates no bucket."""

    def __init__(self, file_system: Any, protocol: str) -> None:
        self._file_system = file_system
        self._protocol = protocol

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._file_system, name)
        if not callable(attribute):
            return attribute

        def call(*args: Any, **kwargs: Any) -> Any:
            path_index = 1 if name == "put_file" else 0
            path = args[path_index] if len(args) > path_index else ""
            url = self._get_url(path[0] if isinstance(path, list) and path else path)
            return _convert_errors(attribute, url)(*args, **kwargs)

        return call

    def mkdir(self, path: str, **kwargs: Any) -> None:
        """Only checks the bucket: it needs no directories, and fsspec's `mkdir` would create it."""
        bucket = path.partition("/")[0]
        if not self.exists(bucket):
            raise FileNotFoundError(errno.ENOENT, "No such bucket", self._get_url(bucket))

    def open(self, path: str, *args: Any, **kwargs: Any) -> Any:
        """Opens a file whose later requests also raise `OSError`."""
        url = self._get_url(path)
        file = _convert_errors(self._file_system.open, url)(path, *args, **kwargs)
        binary_file = file.buffer if isinstance(file, io.TextIOWrapper) else file
        for name in ("read", "write", "flush", "close"):
            setattr(binary_file, name, _convert_errors(getattr(binary_file, name), url))
        return file

    def _get_url(self, path: object) -> str:
        return f"{self._protocol}://{path}"


def _convert_errors(function: Callable[..., Any], url: str) -> Callable[..., Any]:
    """Wraps `function`, so that a failed request for `url` raises `BucketError`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if not _is_request_error(error):
                raise
            message = " ".join(str(error).split()) or type(error).__name__
            raise BucketError(errno.EIO, message, url) from error

    return call


def _is_request_error(error: Exception) -> bool:
    """Returns False for programming errors, and for results such as `FileNotFoundError`."""
    if isinstance(error, BucketError | io.UnsupportedOperation):
        return False
    if type(error).__module__ != "builtins":  # of gcsfs, google-auth, aiohttp or botocore
        return True
    if isinstance(error, ValueError):
        return str(error).startswith("Bad Request")  # gcsfs's, as for an invalid bucket name
    return type(error) is OSError or isinstance(error, ConnectionError | TimeoutError)


def is_local(path: Path) -> bool:
    """Returns whether a result of `as_path` is on the local file system."""
    return isinstance(path, Path)


def remove_file(path: Path) -> None:
    """Removes a local or remote file, if it exists."""
    if is_local(path):
        path.unlink(missing_ok=True)
    elif path.exists():
        remote: Any = path
        remote.fs.rm_file(remote.path)  # `unlink` would expand the name as a glob


def copy_file(source: Path, destination: Path) -> None:
    """Copies a local or remote file, and creates the parent directories of `destination`."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    if is_local(source) and not is_local(destination):
        remote: Any = destination
        # On Ctrl-C, closing an open remote file would commit a partial upload.
        remote.fs.put_file(str(source), remote.path)
        return
    with source.open("rb") as reader, destination.open("wb") as writer:
        shutil.copyfileobj(reader, writer)


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def list_files(directory: Path) -> dict[str, Path]:
    """Lists the files under `directory` at any depth, following symbolic links.

    Returns:
        The paths, keyed and sorted by their POSIX path relative to `directory`. Empty if
        `directory` does not exist.

    Raises:
        OSError: A subdirectory is unreadable.
    """
    if is_local(directory):
        walk = os.walk(directory, onerror=_raise_unless_missing, followlinks=True)
        names = [
            Path(parent, file_name).relative_to(directory).as_posix()
            for parent, _, file_names in walk
            for file_name in file_names
        ]
    else:
        remote: Any = directory
        prefix = remote.path.rstrip("/") + "/"
        keys = remote.fs.find(prefix)
        names = [key.removeprefix(prefix) for key in keys if not key.endswith("/")]
    return {name: directory / name for name in sorted(names)}


def iterate_links(directory: Path, *, include_hard_links: bool) -> Iterator[Path]:
    """Yields the resolved target of each symbolic link under a local `directory`, at any depth.

    Regular files cost no `stat` call unless `include_hard_links` is set.
    """
    pending, visited = [directory], set()
    while pending:
        current = pending.pop()
        if current in visited or not os.access(current, os.R_OK | os.X_OK):
            continue
        visited.add(current)
        with os.scandir(current) as entries:
            for entry in entries:
                if entry.is_symlink():
                    if not Path(entry).exists():
                        continue
                    yield Path(entry).resolve()
                if entry.is_dir():
                    pending.append(Path(entry).resolve())
                elif include_hard_links and entry.stat().st_nlink > 1:
                    yield Path(entry)


def read_spans(spans: Sequence[tuple[Path, int, memoryview]]) -> None:
    """Reads byte ranges into buffers. Remote ranges are requested concurrently.

    Args:
        spans: Tuples `(path, offset, buffer)`, all local or all remote. Each buffer is filled.
    """
    if spans and not is_local(spans[0][0]):
        files, starts, buffers = cast(Any, zip(*spans, strict=True))
        ends = [start + len(buffer) for _, start, buffer in spans]
        names = [file.path for file in files]
        contents = files[0].fs.cat_ranges(names, list(starts), ends, on_error="raise")
        for buffer, content in zip(buffers, contents, strict=True):
            buffer[:] = content
        return
    for path, start, buffer in spans:
        with path.open("rb") as file:
            file.seek(start)
            if file.readinto(buffer) != len(buffer):
                raise OSError(f"{path}: truncated; expected at least {start + len(buffer)} bytes")


class StagingDirectory:
    """A local copy of a remote directory, for a library that can only write local files.

    Attributes:
        local: The directory to read and write. It is `directory` itself if that is local, and
            then `pull` and `push` do nothing.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._temporary_directory = tempfile.TemporaryDirectory()
        self.local = (
            directory.absolute() if is_local(directory) else Path(self._temporary_directory.name)
        )
        self.local.mkdir(parents=True, exist_ok=True)
        self._synced_versions: dict[str, tuple[int, int]] = {}

    def pull(self) -> None:
        """Downloads every remote file to `local`."""
        if not is_local(self._directory):
            for name, path in list_files(self._directory).items():
                copy_file(path, self.local / name)
            self._synced_versions = self._get_file_versions()

    def push(self) -> None:
        """Uploads the changed files, and only then removes the deleted ones from the remote."""
        if not is_local(self._directory):
            versions = self._get_file_versions()
            for name, _ in sorted(versions.items() - self._synced_versions.items()):
                copy_file(self.local / name, self._directory / name)
            for name in self._synced_versions.keys() - versions.keys():
                remove_file(self._directory / name)
            self._synced_versions = versions

    def _get_file_versions(self) -> dict[str, tuple[int, int]]:
        """Returns the size and modification time of each local file."""
        stats = {name: path.stat() for name, path in list_files(self.local).items()}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
