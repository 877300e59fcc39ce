"""Commands remove or replace only their own files, and never an input."""

import contextlib
import os
import resource
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from vgmt_jax import output_safety, storage
from vgmt_jax.errors import UserError
from vgmt_jax.main import main
from vgmt_jax.paths import as_path, is_local, list_files


def write_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


def write_output(path, *names):
    with output_safety.create_directory_atomically(path, "marker", overwrite=True) as staging:
        write_files(staging, "marker", *names)


@contextlib.contextmanager
def limit_file_size(byte_count):
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


@pytest.mark.parametrize(
    "command",
    [
        "report run --data=corpus --output=corpus/a/b/train.de",
        "report run --images=corpus --output=corpus/a/b/train.de",
        "report run --data=corpus --output=symbolic.html",
        "report run --data=corpus --output=hard.html",
        "report run --data=corpus --output=outside/val.de",
        "report corpus --output=corpus/a/b/train.de",
        "analyze --model=run --data=run --mlt=corpus --output=corpus/a/b/train.de",
        "analyze --model=run --data=run --words=outside/val.de --output=outside/val.de",
        "translate --model=run --features=corpus --input=x --output=corpus/a/b/train.de",
        "export --model=corpus/a/b --output=corpus --overwrite",
        "export --model=corpus --output=outside --overwrite",
        "import --checkpoint=outside/val.de --codes=x --output=outside --overwrite",
    ],
)
def test_main_rejects_output_that_is_an_input(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, "run/run.json", "corpus/a/b/train.de", "outside/val.de")
    (tmp_path / "symbolic.html").symlink_to("corpus/a/b/train.de")
    (tmp_path / "hard.html").hardlink_to("corpus/a/b/train.de")
    (tmp_path / "corpus/linked").symlink_to("../outside")
    (tmp_path / "corpus/a/cycle").symlink_to(".")
    assert main(command.split()) == 2
    assert "is also an input" in capsys.readouterr().err


def test_output_check_accepts_new_files_and_reports_without_traversal(tmp_path, monkeypatch):
    write_files(tmp_path, "run/run.json", "run/report.html")
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: pytest.fail(f"listed {path}"))
        for name in ("run/report.html", "run/new.json"):
            output_safety.check_output_is_not_input(tmp_path / name, tmp_path / "run")


@pytest.fixture(params=["local", "remote"])
def directory(request, tmp_path):
    return tmp_path / "out" if request.param == "local" else as_path(f"memory://{tmp_path}/out")


def test_remove_owned_keeps_all_other_files(directory):
    write_files(directory, "a/1.json", "a/notes", "b/c/d", "e.json/notes", "a/.2.json.vgmt-partial")
    output_safety.remove_owned(directory, ["a/*.json", "b/**", "*.json", "missing/*"])
    assert list(list_files(directory)) == ["a/notes", "e.json/notes"]
    if is_local(directory):
        assert not (directory / "b").exists()


def test_output_check_covers_nested_files(directory):
    write_files(directory, "a/b/c", "ab")
    output_safety.check_output_is_not_input(directory / "ab", directory / "a")
    with pytest.raises(UserError, match="also an input"):
        output_safety.check_output_is_not_input(directory / "a/b/c", directory / "a")


def test_create_directory_replaces_only_owned_files(directory):
    write_output(directory, "old[1]", "sub/old")
    write_files(directory, "notes", "sub/notes")
    write_output(directory, "new")
    expected = [output_safety.FILE_LIST, "marker", "new", "notes", "sub/notes"]
    assert list(list_files(directory)) == expected
    with pytest.raises(UserError, match="did not write notes"):
        write_output(directory, "notes")
    assert list(list_files(directory)) == expected


def test_create_directory_keeps_added_files_without_file_list(directory):
    write_files(directory, "marker", "weights", "notes")
    write_output(directory, "weights")
    write_output(directory, "other")
    assert list(list_files(directory)) == [output_safety.FILE_LIST, "marker", "notes", "other"]


def test_atomic_write_keeps_a_file_named_partial(tmp_path):
    write_files(tmp_path, "x.partial")
    storage.write_atomically(tmp_path / "x", b"new")
    assert (tmp_path / "x.partial").read_text() == "x.partial"


@pytest.mark.parametrize("library", ["safetensors", pytest.param("torch", marks=pytest.mark.slow)])
def test_create_directory_reports_path_and_cause_of_failed_write(tmp_path, library):
    save = safetensors.numpy.save_file if library == "safetensors" else __import__("torch").save
    with (
        pytest.raises(OSError, match=f"File too large: '{tmp_path}/out"),
        limit_file_size(2**20),
        output_safety.create_directory_atomically(
            tmp_path / "out", "marker", overwrite=False
        ) as staging,
    ):
        save({"weight": np.zeros(2**18)}, staging / "weights")
    assert not list(tmp_path.iterdir())


def test_main_reports_native_write_error_in_one_line(tmp_path, monkeypatch, capsys):
    def fail(flags):
        raise RuntimeError("Error while serializing: No space left on device (os error 28)")

    monkeypatch.setattr("vgmt_jax.commands.train.run", fail)
    assert main(["train", "--config=vtlm", f"--workdir={tmp_path}"]) == 2
    assert capsys.readouterr().err == f"vgmt: {tmp_path}: No space left on device\n"


@pytest.mark.slow
def test_create_directory_removes_only_stale_staging_directories(tmp_path):
    program = (
        "import pathlib, sys\n"
        "from vgmt_jax.output_safety import create_directory_atomically\n"
        "with create_directory_atomically(pathlib.Path(sys.argv[1]), 'marker', overwrite=True):\n"
        "    print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        write_output(tmp_path / "out")
        assert len(list(tmp_path.iterdir())) == 2
        process.kill()
    write_output(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_lock_directory_keeps_foreign_lock_file(tmp_path):
    write_files(tmp_path, ".lock")
    with (
        pytest.raises(UserError, match="lock file"),
        output_safety.lock_directory(tmp_path, "a", "store"),
    ):
        pass
    assert (tmp_path / ".lock").read_text() == ".lock"


def test_list_files_reports_an_unreadable_directory(tmp_path, monkeypatch):
    def deny_access(path):
        raise PermissionError(13, "Permission denied", path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", deny_access)
        with pytest.raises(PermissionError):
            list_files(tmp_path)
