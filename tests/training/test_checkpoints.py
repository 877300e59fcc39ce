"""Only corrupt checkpoints are renamed, and only checkpoints are removed."""

import errno
import shutil
import subprocess
import sys
import threading

import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.commands.test_output_safety import limit_file_size, write_files
from vgmt_jax import distributed
from vgmt_jax.errors import UserError
from vgmt_jax.paths import as_path, list_files
from vgmt_jax.training.checkpoints import Checkpoint, Checkpointer, Progress
from vgmt_jax.training.step import TrainState


def create_checkpoint(step, name="weight", size=4096):
    variables = {name: np.random.default_rng(step).random(size)}
    state = TrainState(np.array(step), np.zeros((), int), variables, ())
    return Checkpoint(state, variables, Progress(step=step))


def save_steps(directory, *steps, size=4096):
    checkpointer = Checkpointer(directory)
    for step in steps:
        checkpointer.save(create_checkpoint(step, size=size))
    checkpointer.wait_until_finished()


def test_save_returns_before_the_commit_and_copies_the_arrays(tmp_path, monkeypatch):
    may_commit, finalize = threading.Event(), ocp.CompositeCheckpointHandler.finalize

    def finalize_when_allowed(handler, directory):
        assert may_commit.wait(timeout=60)
        finalize(handler, directory)

    monkeypatch.setattr(ocp.CompositeCheckpointHandler, "finalize", finalize_when_allowed)
    checkpointer, checkpoint = Checkpointer(tmp_path), create_checkpoint(4, size=2**20)
    checkpointer.save(checkpoint)
    checkpoint.state.variables["weight"][:] = 0  # as a step overwrites a donated buffer
    checkpoint.progress.validations[8] = {}
    assert checkpointer.list_steps() == []
    may_commit.set()
    checkpointer.wait_until_finished()
    restored = checkpointer.restore(create_checkpoint(0, size=2**20))
    expected = create_checkpoint(4, size=2**20)
    np.testing.assert_array_equal(
        restored.state.variables["weight"], expected.state.variables["weight"]
    )
    assert restored.progress == expected.progress


def test_restore_on_another_process_reads_the_selected_step_from_a_bucket(tmp_path, monkeypatch):
    bucket = as_path(f"memory://{tmp_path.name}/checkpoints")
    save_steps(bucket, 4, 8)
    monkeypatch.setattr(distributed, "is_main_process", lambda: False)
    monkeypatch.setattr(distributed, "run_on_main_process", lambda function: 4)
    restored = Checkpointer(bucket).restore(create_checkpoint(0))
    np.testing.assert_equal(restored.best_variables, create_checkpoint(4).best_variables)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EIO, "Input/output error"),
        PermissionError(errno.EACCES, "Permission denied"),
        MemoryError(),
        ValueError("RESOURCE_EXHAUSTED: Too many open files"),
    ],
)
def test_restore_keeps_a_checkpoint_after_a_transient_error(tmp_path, monkeypatch, error):
    def raise_error(*args, **kwargs):
        raise error

    save_steps(tmp_path, 4)
    with monkeypatch.context() as patch:
        patch.setattr(ocp.Checkpointer, "restore", raise_error)
        with pytest.raises(UserError, match="4: cannot be restored"):
            Checkpointer(tmp_path).restore(create_checkpoint(0))
    assert Checkpointer(tmp_path).restore(create_checkpoint(0)).progress.step == 4


def test_restore_rejects_a_different_structure(tmp_path):
    save_steps(tmp_path, 4)
    with pytest.raises(UserError, match="4: cannot be restored"):
        Checkpointer(tmp_path).restore(create_checkpoint(0, name="other"))
    assert [path.name for path in tmp_path.iterdir()] == ["4"]


@pytest.mark.parametrize("corruption", ["remove", "empty", "truncate", "overwrite"])
def test_restore_returns_saved_weights_whichever_file_is_corrupt(tmp_path, corruption):
    save_steps(tmp_path / "original", 4, 8)
    for index, (name, path) in enumerate(list_files(tmp_path / "original/8").items()):
        directory = shutil.copytree(tmp_path / "original", tmp_path / str(index))
        content = path.read_bytes()
        (directory / "8" / name).unlink()
        contents = {"empty": b"", "truncate": content[:-9], "overwrite": b"\xff" * len(content)}
        if corruption in contents:
            (directory / "8" / name).write_bytes(contents[corruption])
        restored = Checkpointer(directory).restore(create_checkpoint(0))
        assert restored.progress.step == (4 if (directory / "damaged-8").exists() else 8)
        np.testing.assert_equal(
            restored.best_variables, create_checkpoint(restored.progress.step).best_variables
        )


def test_checkpointer_keeps_the_users_files_and_earlier_corrupt_steps(tmp_path):
    names = ["1/notes", "2024/notes", "damaged-12/notes", "4/notes"]
    write_files(tmp_path, *names[:3], "3.orbax-checkpoint-tmp/arrays/data")
    save_steps(tmp_path, 4)
    write_files(tmp_path, names[3])
    save_steps(tmp_path, 8, 12)
    (tmp_path / "12/progress/metadata").write_text("{")
    assert Checkpointer(tmp_path).restore(create_checkpoint(0)).progress.step == 8
    remaining = [
        name for name in list_files(tmp_path) if not name.startswith(("8/", "damaged-12."))
    ]
    assert remaining == sorted(names)


def test_save_names_the_directory_and_the_cause_of_a_failed_write(tmp_path):
    save_steps(tmp_path, 4)
    message = r"step 8 could not be saved \(File too large\); the same command resumes at step 4"
    with pytest.raises(UserError, match=message), limit_file_size(2**20):
        save_steps(tmp_path, 8, size=2**18)


@pytest.mark.slow
def test_main_prints_one_line_for_a_failed_checkpoint_write(tmp_path):
    program = f"""
from tests.training.test_checkpoints import limit_file_size, save_steps
from vgmt_jax.commands import train
from vgmt_jax.main import main
train.run = lambda flags: save_steps(flags.workdir, 8, size=2**19)
with limit_file_size(2**20):
    main(["train", "--config=vtlm", "--workdir={tmp_path}"])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.startswith(f"vgmt: {tmp_path}: step 8 could not be saved (File too large)")
    assert result.stderr.count("\n") == 1
