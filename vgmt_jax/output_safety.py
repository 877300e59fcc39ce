"""Output directories that replace or remove only this program's files, and never an input."""

import contextlib
import glob
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import filelock

from vgmt_jax.errors import UserError, format_list
from vgmt_jax.paths import copy_file, is_local, iterate_links, list_files, remove_file
from vgmt_jax.storage import find_os_error, get_temporary_name, write_atomically

LOCK_FILE = ".lock"
# Lists the relative paths that `create_directory_atomically` wrote, one per line.
FILE_LIST = ".vgmt_files"
_PROBE_BYTES = 2**12


def check_output_is_not_input(output: Path | None, *inputs: Path | None) -> None:
    """Raises UserError if replacing `output`, a file or a directory, would change an input.

    An input directory stands for every file under it, including the targets of its links. It is
    traversed only if `output` exists and could be such a target.
    """
    if output is None or not (output.is_file() or output.is_dir()):
        return
    for path in inputs:
        if path is not None and path.exists() and _overlaps_input(output, path):
            raise UserError(f"{output}: is also an input ({path}), and would be overwritten")


def _overlaps_input(output: Path, input_path: Path) -> bool:
    if is_local(output) != is_local(input_path):
        return False
    output, input_path = output.resolve(), input_path.resolve()
    if _is_within(input_path, output):
        return True
    if not input_path.is_dir():
        return False
    is_hard_linked = is_local(output) and output.is_file() and output.stat().st_nlink > 1
    if output.suffix.lower() in (".html", ".htm") and not is_hard_linked:
        return False  # no command reads HTML, so a report may be rewritten inside a run
    if output.is_file() and _is_within(output, input_path):
        return True
    if not is_local(output):
        return False
    return any(
        _is_within(target, output) or (output.is_file() and _is_within(output, target))
        for target in iterate_links(input_path, include_hard_links=is_hard_linked)
    )


def _is_within(path: Path, ancestor: Path) -> bool:
    """Returns whether `path` is `ancestor` or is under it.

    Local paths are compared by inode, which covers hard links and case-insensitive file systems.
    """
    if not is_local(path):
        return f"{path}/".startswith(f"{str(ancestor).rstrip('/')}/")
    return any(candidate.samefile(ancestor) for candidate in (path, *path.parents))


def remove_owned(directory: Path, patterns: Iterable[str]) -> None:
    """Removes the files that match `patterns`, then the directories that this leaves empty.

    The temporary file of an interrupted write of a matching file is removed too.

    Args:
        directory: The root, which is itself removed if it is left empty.
        patterns: Globs relative to `directory`. A matching directory keeps its contents; use
            `name/**` to remove a tree.
    """
    matches: set[Path] = set()
    for pattern in map(PurePosixPath, patterns):
        matches.update(directory.glob(str(pattern)))
        if pattern.name != "**":
            temporary_pattern = pattern.with_name(get_temporary_name(pattern.name))
            matches.update(directory.glob(str(temporary_pattern)))
    for path in matches:
        if not path.is_dir():
            remove_file(path)
    if is_local(directory):  # a bucket has no empty directories
        parents = {
            parent
            for path in matches
            for parent in path.parents
            if parent.is_relative_to(directory)
        }
        for path in sorted(matches | parents, reverse=True):
            if path.is_dir() and not path.is_symlink() and not any(path.iterdir()):
                path.rmdir()


@contextlib.contextmanager
def create_directory_atomically(path: Path, marker: str, *, overwrite: bool) -> Iterator[Path]:
    """Yields a staging directory, whose files move to `path` only if the block succeeds.

    Args:
        path: The output directory.
        marker: The name of a file that identifies an earlier output of the same command.
        overwrite: Whether to replace an earlier output. Files that the user added are kept.

    Raises:
        UserError: `path` is not empty and may not be replaced.
    """
    _check_replaceable(path, marker, overwrite=overwrite)
    path = path.resolve() if is_local(path) else path
    with _create_staging_directory(path) as staging:
        try:
            yield staging
            (staging / FILE_LIST).write_text("\n".join(list_files(staging)), encoding="utf-8")
        except UserError:
            raise
        except Exception as error:
            write_error = _find_write_error(error, staging, path)
            if write_error is not None:
                raise write_error from None
            raise
        _check_replaceable(path, marker, overwrite=overwrite)  # a concurrent run may have finished
        if is_local(path) and not path.exists():
            staging.rename(path)
        else:
            _replace_owned_files(staging, path)


def _check_replaceable(path: Path, marker: str, *, overwrite: bool) -> None:
    if path.exists() and any(path.iterdir()):
        if not (path / marker).exists() and marker not in _read_file_list(path):
            raise UserError(f"{path}: is not empty, and this command did not write it")
        if not overwrite:
            raise UserError(f"{path}: exists; give --overwrite to replace it")


def _read_file_list(directory: Path) -> set[str]:
    path = directory / FILE_LIST
    return set(path.read_text(encoding="utf-8").splitlines()) if path.exists() else set()


@contextlib.contextmanager
def _create_staging_directory(output: Path) -> Iterator[Path]:
    """Creates a locked staging directory, and removes the unlocked ones that killed runs left."""
    parent = output.parent if is_local(output) else Path(tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    prefix = get_temporary_name(output.name) + "-"
    for lock_path in list(parent.glob(f"{glob.escape(prefix)}*/{LOCK_FILE}")):
        with contextlib.suppress(OSError), filelock.FileLock(lock_path, blocking=False):
            shutil.rmtree(lock_path.parent)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as temporary_directory,
        filelock.FileLock(Path(temporary_directory, LOCK_FILE)),
    ):
        staging = Path(temporary_directory, "new")
        staging.mkdir()
        yield staging


def _find_write_error(error: Exception, staging: Path, output: Path) -> OSError | None:
    """Returns the write error that caused `error`, if any, with its path mapped to `output`."""
    cause = find_os_error(error)
    if cause and cause.filename and not str(cause.filename).startswith(str(staging)):
        return None
    files = list_files(staging)
    if files:
        name = max(files, key=lambda name: files[name].stat().st_size)
        try:  # PyTorch reports neither the file nor the errno, so repeat the failure
            with files[name].open("ab") as file:
                file.write(bytes(_PROBE_BYTES))
        except OSError as probe_error:
            return OSError(probe_error.errno, probe_error.strerror, str(output / name))
    return OSError(cause.errno, cause.strerror, str(output)) if cause else None


def _replace_owned_files(staging: Path, output: Path) -> None:
    """Removes the old files first, so that a crash cannot leave a loadable mix of two outputs."""
    new_files = list_files(staging)
    existing = list_files(output).keys() - {FILE_LIST}
    owned = _read_file_list(output) or set(new_files)  # version 1 outputs have no file list
    conflicts = sorted((existing - owned) & new_files.keys())
    if conflicts:
        raise UserError(
            f"{output}: this command did not write {format_list(conflicts)}, and would replace it; "
            "move it, or choose another --output"
        )
    file_list = new_files.pop(FILE_LIST).read_bytes()
    write_atomically(output / FILE_LIST, "\n".join(sorted(owned | new_files.keys())).encode())
    remove_owned(output, map(glob.escape, existing & owned))
    for name, path in new_files.items():
        if is_local(output):
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, output / name)
        else:
            copy_file(path, output / name)
    write_atomically(output / FILE_LIST, file_list)


@contextlib.contextmanager
def lock_directory(directory: Path, marker: str, description: str) -> Iterator[None]:
    """Creates `directory` if necessary, and locks it for one writer. A bucket is not locked.

    Args:
        directory: Must be empty, or contain `marker`.
        marker: The name of an entry that an earlier run of the same command created.
        description: What the directory is, for messages, such as `"work directory"`.

    Raises:
        UserError: The directory has other contents, or another process holds its lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    entries = {entry.name for entry in directory.iterdir()} if directory.exists() else set()
    entries -= {LOCK_FILE, get_temporary_name(marker)}
    if entries and marker not in entries:
        raise UserError(
            f"{directory}: is not empty and is not a {description}; choose another directory"
        )
    if not is_local(directory):
        yield
        return
    if (directory / LOCK_FILE).is_file() and (directory / LOCK_FILE).stat().st_size:
        raise UserError(f"{directory / LOCK_FILE}: is not this program's lock file; move it")
    try:
        lock = filelock.FileLock(directory / LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"{directory}: another process is writing to this {description}") from None
    with lock:
        yield
