"""The workers, the deadlines and the result file that all checks share."""

import contextlib
import dataclasses
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tools.benchmark.context import BenchmarkContext
from tools.benchmark.timing import TableRow, Timing, format_table_row
from tools.benchmark.worker import Worker, WorkerError


class Failure(NamedTuple):
    """Stands for a result that could not be measured."""

    reason: str

    def __str__(self) -> str:
        return "failed: " + re.sub(r"[\s|]+", " ", self.reason)[:100]


@dataclasses.dataclass
class Session:
    """One run of `tools.check_gpu`.

    Attributes:
        context: The data, the scratch directory and the selected stages.
        output_directory: Receives `results.md`, and each worker's log in `logs`.
        platform: JAX's name for the device.
        window_steps: The number of steps in a timed round of `vgmt train`.
        sentence_count: The number of sentences in a timed round of translation.
        ready_deadline: The monotonic time at which workers that are still preparing are killed.
        final_deadline: The monotonic time at which all workers are killed.
        turn_timeout: The seconds after which a worker that is being timed is killed.
        workers: Ends all workers when it is closed.
        has_failed: Whether a check or a measurement of vgmt_jax has failed.
    """

    context: BenchmarkContext
    output_directory: Path
    platform: str
    window_steps: int
    sentence_count: int
    ready_deadline: float
    final_deadline: float
    turn_timeout: float
    workers: contextlib.ExitStack
    has_failed: bool = False
    _headings: tuple[str, ...] = ()
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def start_worker(
        self, name: str, function: Callable[..., Any], *arguments: Any, jax_on_device: bool
    ) -> Worker:
        """Starts a worker that shares the GPU and the cores with the others."""
        environment = {
            "JAX_PLATFORMS": "cuda,cpu" if jax_on_device and self.platform == "cuda" else "cpu",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "XDG_CACHE_HOME": str(self.context.compilation_cache),
            "HF_HUB_OFFLINE": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(self.context.compilation_cache / "torch"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "OMP_NUM_THREADS": "1",
        }
        if self.platform == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        path = self.output_directory / "logs" / re.sub(r"\W+", "-", name)
        return self.workers.enter_context(
            Worker(path, function, *arguments, environment=environment)
        )

    def run_worker(
        self, name: str, function: Callable[..., Any], *arguments: Any, jax_on_device: bool
    ) -> Any:
        """Returns the result of an untimed worker, or a `Failure`."""
        worker = self.start_worker(name, function, *arguments, jax_on_device=jax_on_device)
        worker.wait_until_ready(self.ready_deadline)
        return self.get_result(worker)

    def get_result(self, worker: Worker | Failure) -> Any:
        """Gives a worker its turn, and returns its result or a `Failure`."""
        if isinstance(worker, Failure):
            return worker
        try:
            return worker.get_result(min(self.turn_timeout, self.final_deadline - time.monotonic()))
        except WorkerError as error:
            return Failure(str(error).splitlines()[0])

    def write_row(self, row: TableRow, *, has_failed: bool) -> None:
        """Prints a row and appends it to `results.md`. New headings start a new table."""
        with self._lock, (self.output_directory / "results.md").open("a") as file:
            text = format_table_row(row, with_headings=tuple(row) != self._headings)
            self._headings = tuple(row)
            self.has_failed |= has_failed
            print(text, file=file)
            print(text, flush=True)

    def write_comparison(
        self, labels: TableRow, timings: dict[str, Timing | Failure], item_count: int
    ) -> None:
        """Writes each throughput, and the speedup of the first over the fastest of the others."""
        vgmt, *baselines = timings.values()
        measured = [timing for timing in baselines if isinstance(timing, Timing)]
        speedup = "not measured"
        if isinstance(vgmt, Timing) and measured:
            speedup = f"{min(map(vgmt.compute_speedup, measured)):.2f}"
        cells = {
            name: timing.format_throughput(item_count)
            if isinstance(timing, Timing)
            else str(timing)
            for name, timing in timings.items()
        }
        self.write_row(labels | cells | {"Speedup": speedup}, has_failed=isinstance(vgmt, Failure))
