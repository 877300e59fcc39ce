"""Times implementations in separate processes and alternating rounds, so all see the same load."""

import dataclasses
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

type TableRow = dict[str, str]  # cells by column heading

_RSS_UNITS_PER_GIGABYTE = 1e9 if sys.platform == "darwin" else 1e9 / 1024
_remote_instance: Any = None  # set only in the process of a `RemoteObject`


class Measurement(NamedTuple):
    """The wall time and peak resident memory of one run."""

    seconds: float
    peak_gigabytes: float


@dataclasses.dataclass
class Timing:
    """The measurements of one implementation."""

    warmup_seconds: float  # of the initial run, which also compiles and fills caches
    round_seconds: list[float] = dataclasses.field(default_factory=list)
    peak_gigabytes: float = 0.0

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.round_seconds)

    def format_throughput(self, item_count: int) -> str:
        """Formats the median number of items per second, with half the range as its spread."""
        spread = (max(self.round_seconds) - min(self.round_seconds)) / 2 / self.median_seconds
        throughput = item_count / self.median_seconds
        decimals = 1 if throughput < 100 else 0
        return f"{throughput:,.{decimals}f} ±{spread:.0%}"

    def compute_speedup(self, baseline: Self) -> float:
        """Returns the median, over rounds, of the baseline's time divided by this one's."""
        rounds = zip(self.round_seconds, baseline.round_seconds, strict=True)
        return statistics.median(baseline_seconds / seconds for seconds, baseline_seconds in rounds)


class RemoteObject:
    """Holds `factory(*arguments)` in a new process."""

    def __init__(self, factory: Callable[..., Any], *arguments: Any) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pool.submit(_create_instance, factory, *arguments).result()

    def call_method(self, name: str, *arguments: Any) -> Any:
        """Calls a method of the object, and returns its result."""
        return self._pool.submit(_call_instance, name, *arguments).result()

    def close(self) -> float:
        """Ends the process, and returns its peak memory in GB."""
        with self._pool:
            return self._pool.submit(get_peak_gigabytes).result()


def format_table_row(row: TableRow, *, with_headings: bool) -> str:
    """Formats a row of a Markdown table. `with_headings` starts a new table."""
    headings = f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|\n" if with_headings else ""
    return f"{headings}| {' | '.join(row.values())} |"


def get_peak_gigabytes() -> float:
    """Returns the peak resident memory of this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _RSS_UNITS_PER_GIGABYTE


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Returns `function(*arguments)`, computed in a new process.

    A child's peak memory starts at its parent's, so the parent must do no heavy work itself.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_module(arguments: Sequence[object], stdout_path: Path) -> Measurement:
    """Measures `python -m <arguments>`, startup included. Exits if that fails."""
    command = [sys.executable, "-m", *map(str, arguments)]
    stderr_path = stdout_path.with_suffix(".log")
    with stdout_path.open("wb") as stdout, stderr_path.open("wb") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{stderr_path.read_text()}")
    return Measurement(time.perf_counter() - start_time, usage.ru_maxrss / _RSS_UNITS_PER_GIGABYTE)


def measure_in_rounds(runs: Sequence[Callable[[], Measurement]], round_count: int) -> list[Timing]:
    """Calls each of `runs` once to warm up, then once per round. Returns a `Timing` for each."""
    timings = [Timing(run().seconds) for run in runs]
    for _ in range(round_count):
        for run, timing in zip(runs, timings, strict=True):
            measurement = run()
            timing.round_seconds.append(measurement.seconds)
            timing.peak_gigabytes = max(measurement.peak_gigabytes, timing.peak_gigabytes)
    return timings


def _create_instance(factory: Callable[..., Any], *arguments: Any) -> None:
    global _remote_instance
    _remote_instance = factory(*arguments)


def _call_instance(method_name: str, *arguments: Any) -> Any:
    return getattr(_remote_instance, method_name)(*arguments)
