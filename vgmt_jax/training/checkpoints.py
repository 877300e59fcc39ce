"""Orbax checkpoints of everything that a stage needs to resume exactly."""

import contextlib
import itertools
import json
import logging
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import msgspec
import orbax.checkpoint as ocp

from vgmt_jax import distributed, output_safety, storage
from vgmt_jax.errors import UserError
from vgmt_jax.models.base import Variables
from vgmt_jax.paths import StagingDirectory, list_files
from vgmt_jax.training.step import TrainState

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_KEEP_COUNT = 2
# What Orbax writes in a step's directory. A numbered directory without these is the user's.
_METADATA_FILES = ("_CHECKPOINT_METADATA", "arrays/_METADATA", "progress/metadata")
_OWNED_PATTERNS = ("_CHECKPOINT_METADATA", "commit_success.txt", "arrays/**", "progress/**")
_CORRUPTION_ERRORS = (FileNotFoundError, json.JSONDecodeError, UnicodeError, msgspec.DecodeError)
# TensorStore's status codes for missing or malformed data, and its decompression error.
_CORRUPTION_STATUS = re.compile(
    r"\b(DATA_LOSS|OUT_OF_RANGE|NOT_FOUND):|(ZSTD_decompress|Zstd-compressed)(?!.*Alloc)"
)


class Progress(msgspec.Struct, kw_only=True):
    """The part of a checkpoint that is stored as JSON."""

    format_version: int = FORMAT_VERSION
    step: int = 0
    seconds: float = 0.0
    best_step: int = 0
    validations: dict[int, dict[str, float]] = {}  # metrics by step


class Checkpoint(NamedTuple):
    """A training state, the variables at `progress.best_step`, and the progress."""

    state: Any  # a `TrainState` when it is saved or restored; in the loop, the step's own form
    best_variables: Variables
    progress: Progress


class Checkpointer:
    """Saves asynchronously, and keeps the latest two so that a run survives a corrupt checkpoint.

    The state is replicated, so the main process writes all of it and every process reads all of it.
    A checkpoint therefore does not depend on the number of devices or processes.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._orbax = _create_orbax_checkpointer()
        self._pending_save: Future[None] | None = None
        if distributed.is_main_process():
            self._staging = StagingDirectory(directory)
            self._staging.pull()
            output_safety.remove_owned(self._staging.local, ["[0-9]*.orbax-checkpoint-tmp*/**"])
            self._staging.local.mkdir(exist_ok=True)

    def list_steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, latest first. For the main process only."""
        steps = [
            int(path.name)
            for path in self._staging.local.iterdir()
            if re.fullmatch("0|[1-9][0-9]*", path.name) and path.is_dir() and _is_checkpoint(path)
        ]
        return sorted(steps, reverse=True)

    def save(self, checkpoint: Checkpoint) -> None:
        """Starts a save, after the previous one has finished.

        Orbax copies the arrays before this returns, so the caller may donate the state. The
        checkpoint is durable only after `wait_until_finished`.
        """
        if not distributed.is_main_process():
            return
        self.wait_until_finished()
        step, saved_steps = checkpoint.progress.step, self.list_steps()
        if step in saved_steps:
            return
        previous_step = max(saved_steps, default=0)
        args = ocp.args.Composite(
            arrays=ocp.args.StandardSave(_get_host_arrays(checkpoint)),
            progress=ocp.args.JsonSave(msgspec.to_builtins(checkpoint.progress, str_keys=True)),
        )
        with self._report_write_error(step, previous_step):
            self._orbax.save(self._staging.local / str(step), args=args)
        executor = ThreadPoolExecutor(max_workers=1)
        self._pending_save = executor.submit(self._finalize_save, step, previous_step)
        executor.shutdown(wait=False)

    def wait_until_finished(self) -> None:
        """Blocks until the pending save is durable. Raises UserError if it failed."""
        pending_save, self._pending_save = self._pending_save, None
        if pending_save is not None:
            pending_save.result()

    def check_for_errors(self) -> None:
        """Raises UserError if the pending save has failed. Never blocks."""
        if self._pending_save is not None and self._pending_save.done():
            self.wait_until_finished()

    def restore(self, initial: Checkpoint) -> Checkpoint:
        """Restores the latest readable checkpoint. Every process must call it.

        Args:
            initial: The checkpoint of step 0, which gives the structure, shapes and dtypes.

        Returns:
            The checkpoint, in host memory, or `initial` if there is none.
        """
        latest = self._restore_latest(initial) if distributed.is_main_process() else None
        step = distributed.run_on_main_process(lambda: latest.progress.step if latest else None)
        if step is None:
            return initial
        if latest is not None:
            return latest
        try:
            staging = StagingDirectory(self._directory / str(step))
            staging.pull()
            return self._read(staging.local, initial)
        except (OSError, ValueError) as error:
            raise self._make_restore_error(step, error) from None

    def _finalize_save(self, step: int, previous_step: int) -> None:
        """Runs in a thread, so that a bucket receives the checkpoint as soon as it is complete."""
        with self._report_write_error(step, previous_step):
            self._orbax.wait_until_finished()
            for old_step in self.list_steps()[_KEEP_COUNT:]:
                output_safety.remove_owned(self._staging.local / str(old_step), _OWNED_PATTERNS)
            self._staging.push()

    @contextlib.contextmanager
    def _report_write_error(self, step: int, previous_step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore raises ValueError
            raise UserError(
                f"{self._directory}: step {step} could not be saved ({_format_cause(error)}); "
                f"the same command resumes at step {previous_step}"
            ) from None

    def _restore_latest(self, initial: Checkpoint) -> Checkpoint | None:
        """Also renames the corrupt checkpoints that are later than the one that it returns."""
        steps = self.list_steps()
        restored = None
        causes_by_corrupt_step = {}
        for step in steps:
            path = self._staging.local / str(step)
            try:
                restored = self._read(path, initial)
                break
            except UserError:
                raise
            except Exception as error:  # Orbax and TensorStore report corruption in many ways
                if not _is_corruption(error, path):
                    raise self._make_restore_error(step, error) from None
                causes_by_corrupt_step[step] = _format_cause(error)
        if len(causes_by_corrupt_step) > 1 and restored is None:
            raise UserError(
                f"{self._directory}: no checkpoint can be read "
                f"({causes_by_corrupt_step[steps[0]]}); remove the directory to restart this stage"
            )
        for step, cause in causes_by_corrupt_step.items():
            logger.warning(
                "%s: corrupt checkpoint (%s); falling back to step %d",
                self._directory / str(step),
                cause,
                (restored or initial).progress.step,
            )
            _rename_corrupt_checkpoint(self._staging.local / str(step))
        return restored

    def _read(self, path: Path, initial: Checkpoint) -> Checkpoint:
        stored_progress = json.loads((path / "progress/metadata").read_bytes())
        version = stored_progress["format_version"]
        if version > FORMAT_VERSION:
            raise UserError(
                f"{self._directory}: format version {version} is newer than this release reads "
                f"({FORMAT_VERSION}); upgrade vgmt_jax"
            )
        (path / "arrays/_METADATA").stat()  # Orbax reports its absence as a structure mismatch
        args = ocp.args.Composite(arrays=ocp.args.StandardRestore(_get_host_arrays(initial)))
        arrays = self._orbax.restore(path, args=args).arrays
        progress = msgspec.convert(stored_progress, Progress, str_keys=True)
        return Checkpoint(arrays["state"], arrays["best"], progress)

    def _make_restore_error(self, step: int, error: Exception) -> UserError:
        return UserError(
            f"{self._directory / str(step)}: cannot be restored ({_format_cause(error)}); "
            "it is unchanged, and the same command resumes once the cause is fixed"
        )


def _create_orbax_checkpointer() -> ocp.AsyncCheckpointer:
    """Creates a checkpointer whose barriers include only this process.

    Orbax's collective save needs one directory for all processes, which the local staging directory
    of a bucket is not. CheckpointManager would treat every numbered directory as a checkpoint.
    """
    process_index = jax.process_index()
    multiprocessing_options = ocp.options.MultiprocessingOptions(process_index, {process_index})
    async_options = ocp.AsyncOptions(create_directories_asynchronously=False)
    handler = ocp.CompositeCheckpointHandler(
        composite_options=ocp.CompositeOptions(
            multiprocessing_options=multiprocessing_options, async_options=async_options
        )
    )
    return ocp.AsyncCheckpointer(
        handler, async_options=async_options, multiprocessing_options=multiprocessing_options
    )


def _get_host_arrays(checkpoint: Checkpoint) -> dict[str, TrainState | Variables]:
    """Returns the arrays as NumPy arrays, under their stored keys."""
    return jax.device_get({"state": checkpoint.state, "best": checkpoint.best_variables})


def _rename_corrupt_checkpoint(path: Path) -> None:
    """Renames `path` to the first unused name of `damaged-<step>`, `damaged-<step>.2`, ..."""
    for number in itertools.count(1):
        suffix = f".{number}" if number > 1 else ""
        destination = path.with_name(f"damaged-{path.name}{suffix}")
        if not destination.exists(follow_symlinks=False):
            path.rename(destination)
            return


def _is_checkpoint(directory: Path) -> bool:
    for name in _METADATA_FILES:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            (directory / name).stat()  # `exists` would suppress a permission or I/O error
            return True
    return False


def _is_corruption(error: BaseException, directory: Path) -> bool:
    """Whether `error` shows missing or malformed content, and all existing files can be read.

    Orbax reports some unreadable files as missing, so they are read here, which raises OSError.
    """
    for path in list_files(directory).values():
        with path.open("rb") as file:
            while file.read(2**20):
                pass
    if storage.find_os_error(error):
        return False
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, _CORRUPTION_ERRORS) or _CORRUPTION_STATUS.search(str(cause)):
            return True
        cause = cause.__cause__
    return False


def _format_cause(error: Exception) -> str:
    """Returns one line, without the source locations that TensorStore appends."""
    if os_error := storage.find_os_error(error):
        return str(os_error.strerror)
    first_line = str(error).partition("\n")[0]
    return first_line.partition(" [source")[0][:300] or type(error).__name__
