"""Writes a stage's TensorBoard directory: scalar summaries and an optional profiler trace."""

import contextlib
import itertools
import struct
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax
from tensorboard.compat.proto import event_pb2, types_pb2
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from vgmt_jax import distributed
from vgmt_jax.paths import StagingDirectory

_PROFILE_START_STEP = 10  # most compilation is over by then


class SummaryWriter:
    """Appends scalar summaries to one event file. Only the main process writes.

    TensorBoard's writers import TensorFlow when it is installed, and tensorboardX imports PyTorch,
    so this class serializes TensorBoard's protocol buffers itself.
    """

    def __init__(self, directory: Path) -> None:
        self._staging: StagingDirectory | None = None
        self._trace = contextlib.ExitStack()
        if distributed.is_main_process():
            self._staging = StagingDirectory(directory)
            # TensorBoard reads a directory's event files in the order of their names.
            self._path = self._staging.local / f"events.out.tfevents.{time.time():.6f}"
            self._append_event(event_pb2.Event(file_version="brain.Event:2"))

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        if self._staging is None:
            return
        event = event_pb2.Event(step=step)
        for tag, scalar in scalars.items():
            value = event.summary.value.add(tag=tag)
            value.metadata.plugin_data.plugin_name = "scalars"
            value.tensor.dtype = types_pb2.DT_FLOAT
            value.tensor.float_val.append(scalar)
        self._append_event(event)

    def flush(self) -> None:
        """Uploads the files, if the directory is in a bucket."""
        if self._staging is not None:
            self._staging.push()

    def wrap_with_profiler[**P, R](self, step_fn: Callable[P, R], num_steps: int) -> Callable[P, R]:
        """Returns `step_fn` with `num_steps` of its calls traced, starting at the eleventh."""
        if not num_steps or self._staging is None:
            return step_fn
        directory = self._staging.local
        call_indices = itertools.count(-_PROFILE_START_STEP)

        def run_traced_step(*args: P.args, **kwargs: P.kwargs) -> R:
            call_index = next(call_indices)
            if call_index == 0:
                self._trace.enter_context(jax.profiler.trace(directory, create_perfetto_trace=True))
            result = step_fn(*args, **kwargs)
            if call_index == num_steps - 1:
                jax.block_until_ready(result)
                self.stop_trace()
            return result

        return run_traced_step

    def stop_trace(self) -> None:
        self._trace.close()

    def _append_event(self, event: event_pb2.Event) -> None:
        """Appends one TFRecord: a length and a payload, each followed by its checksum."""
        event.wall_time = time.time()
        payload = event.SerializeToString()
        with self._path.open("ab") as file:
            for field in (struct.pack("<Q", len(payload)), payload):
                file.write(field + struct.pack("<I", masked_crc32c(field)))


@contextlib.contextmanager
def open_summary_writer(directory: Path) -> Iterator[SummaryWriter]:
    """Yields a writer, and on exit stops any profiler trace that is still running."""
    writer = SummaryWriter(directory)
    try:
        yield writer
    finally:
        writer.stop_trace()
    writer.flush()
