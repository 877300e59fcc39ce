"""Archives the code that TPU workers run: the checkout, the plugins and the config file."""

import re
import subprocess
import sys
import tarfile
from pathlib import Path, PurePosixPath

CHECKOUT = Path(__file__).resolve().parents[1]
_CODE_FLAGS = ("--plugin", "--config")


def create_archive(archive: Path, train_args: list[str]) -> list[str]:
    """Writes the working copies of the tracked files, and the code that `train_args` names.

    Args:
        archive: The tar file to write.
        train_args: The arguments of `vgmt train`.

    Returns:
        `train_args`, with the paths of plugins and config files relative to the archive's root,
        which is the workers' working directory.
    """
    files = {name: CHECKOUT / name for name in list_tracked_files() if (CHECKOUT / name).exists()}
    worker_args = []
    remaining = iter(train_args)
    for argument in remaining:
        flag, separator, value = argument.partition("=")
        if flag not in _CODE_FLAGS:
            worker_args.append(argument)
            continue
        if not separator:
            value = next(remaining, "")
        external_directory = PurePosixPath("external", str(len(worker_args)))
        worker_value, code_files = _collect_code(flag, value, external_directory)
        worker_args.append(f"{flag}={worker_value}")
        files = code_files | files
    with tarfile.open(archive, "w", dereference=True) as file:
        for name, path in files.items():
            file.add(path, name)
    return worker_args


def list_tracked_files() -> list[str]:
    """Returns the paths that git tracks, relative to the checkout."""
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=CHECKOUT, text=True)
    return names.split("\0")[:-1]


def _collect_code(
    flag: str, value: str, external_directory: PurePosixPath
) -> tuple[str, dict[str, Path]]:
    """Returns the value of `flag` on the workers, and the files that it needs by archive name."""
    location = re.sub(r":\w+$", "", value) if flag == "--config" else value
    variant_suffix = value.removeprefix(location)
    path = Path(location).expanduser()
    if not path.exists():
        path = CHECKOUT / path
    is_package = flag == "--plugin" and (path / "__init__.py").is_file()
    if path.suffix != ".py" and not is_package:  # the name of a module or of a shipped config
        top_level = Path(value.partition(".")[0])
        if flag == "--plugin" and (top_level.is_dir() or Path(f"{top_level}.py").is_file()):
            return value, _list_importable_files(top_level.absolute(), PurePosixPath())
        return value, {}
    if not path.exists():
        sys.exit(f"{flag}={value}: no such file")
    path = path.resolve()
    if path.name == "__init__.py":
        path = path.parent
    destination = external_directory
    if path.parent.is_relative_to(CHECKOUT):
        destination = PurePosixPath(path.parent.relative_to(CHECKOUT).as_posix())
    return f"{destination / path.name}{variant_suffix}", _list_importable_files(path, destination)


def _list_importable_files(module: Path, destination: PurePosixPath) -> dict[str, Path]:
    """Lists `module`, with its data if it is a package, and the modules and packages beside it."""
    paths = [*module.parent.glob("*.py"), *module.rglob("*")]
    for package_marker in module.parent.glob("*/__init__.py"):
        paths.extend(package_marker.parent.rglob("*.py"))
    files = {}
    for path in paths:
        parts = path.relative_to(module.parent).parts
        is_excluded = any(part.startswith(".") or part == "__pycache__" for part in parts[1:])
        if path.is_file() and not is_excluded:
            files[str(destination.joinpath(*parts))] = path
    return files
