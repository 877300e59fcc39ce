"""Measures `vgmt train` in this checkout and in the reference commit, and divides the results."""

import compileall
import contextlib
import functools
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tools.benchmark import adapters, probes
from tools.benchmark.context import BenchmarkContext
from tools.benchmark.stages import IMAGE_COUNT, SizedStage
from tools.benchmark.timing import TableRow
from tools.benchmark.worker import PROJECT_DIRECTORY, Worker

_VALIDATION_SENTENCE_COUNTS = {"small": 64, "paper": 16}  # random weights decode to the limit
_LOG_INTERVAL = 50  # the default of `train.log_every`
_HOST_MARKS = range(_LOG_INTERVAL, 1100, 5 * _LOG_INTERVAL)


def benchmark_h100(context: BenchmarkContext) -> Iterator[TableRow]:
    """Counts the kernels and the memory traffic of each stage's bfloat16 step on an H100."""
    probe = functools.partial(probes.install_h100_probe, all_shapes=context.all_shapes)
    for stage in context.list_stages():
        results = _measure_versions(context, stage, probe, precision="bfloat16", is_timed=False)
        costs = [result.cost for result in results]
        token_bytes = [result.cost.traffic_bytes / result.token_count for result in results]
        yield {
            f"H100, {'all shapes' if context.all_shapes else 'most frequent shape'}": str(stage),
            **_compare_values("Traffic per token, MB", [size / 1e6 for size in token_bytes], ".3f"),
            **_compare_values("Kernels", [cost.kernel_count for cost in costs], ",.0f"),
            "Traffic, GB": _join_values([cost.traffic_bytes / 1e9 for cost in costs], ".2f"),
            "Tokens": _join_values([result.token_count for result in results], ",.0f"),
            "Loops counted once": _join_values([cost.dynamic_loop_count for cost in costs], ".0f"),
        }


def benchmark_host(context: BenchmarkContext) -> Iterator[TableRow]:
    """Measures the host's time for a step of the real loop, around a step that computes nothing."""
    probe = functools.partial(probes.install_loop_probe, marks=_HOST_MARKS, is_empty=True)
    for stage in context.list_stages():
        results = _measure_versions(context, stage, probe, precision=context.precision)
        cpu_times = [1000 * statistics.mean(result.cpu_seconds) for result in results]
        wall_times = [1000 * statistics.mean(result.wall_seconds) for result in results]
        yield {
            "Host, per step": str(stage),
            **_compare_values("CPU time, ms", cpu_times, ".2f"),
            "Wall time, ms": _join_values(wall_times, ".2f"),
        }


def benchmark_cold_start(context: BenchmarkContext) -> Iterator[TableRow]:
    """Starts each stage with empty caches, runs a step of every shape, and validates once."""
    for stage in context.list_stages():
        probe = probes.install_cold_start_probe
        results = _measure_versions(
            context, stage, probe, precision=context.precision, keep_cache=True
        )
        shape_counts, start_times, validation_times, peaks = zip(*results, strict=True)
        yield {
            "Cold start": str(stage),
            "Shapes": _join_values(shape_counts, "d"),
            **_compare_values("Start, s", start_times, ".1f"),
            **_compare_values("First validation, s", validation_times, ".1f"),
            **_compare_values("Peak GB", peaks, ".2f"),
        }


def prepare_train_flags(
    context: BenchmarkContext, version: probes.Version, stage: SizedStage
) -> list[str]:
    """Writes the data of `stage` if necessary, and returns the flags that train only it."""
    settings = {
        "stages": stage.name,
        f"{stage.name}.init": "",
        f"{stage.name}.validations": 1,
        "data.dir": _write_corpus(context, stage.size),
        "data.features": _write_store(version, stage.size),
        "train.precision": context.precision,
        "train.score_tests": "false",
        **context.overrides,
    }
    overrides = [f"--config.{key}={value}" for key, value in settings.items()]
    return [f"--config={stage.config}", *overrides]


def get_cache_directory(version: probes.Version, stage: SizedStage) -> Path:
    """Returns the user cache directory that the cold start of `stage` fills."""
    return version.directory / f"cache-{stage.title}-{stage.size}"


def copy_current_version(context: BenchmarkContext) -> probes.Version:
    """Copies this checkout's code to the scratch directory, once."""
    return _copy_version(PROJECT_DIRECTORY, context.scratch / "current", adapters.CURRENT)


@functools.cache
def _copy_version(source: Path, directory: Path, adapter: adapters.Adapter) -> probes.Version:
    """Copies a checkout's code and writes its bytecode, so that all versions start alike."""
    for name in ("vgmt_jax", "configs"):
        shutil.copytree(source / name, directory / name, ignore=shutil.ignore_patterns("*.pyc"))
    compileall.compile_dir(directory, quiet=1)
    return probes.Version(directory, adapter)


def _measure_versions(
    context: BenchmarkContext,
    stage: SizedStage,
    probe: Callable[..., None],
    *,
    precision: str,
    is_timed: bool = True,
    keep_cache: bool = False,
) -> list[Any]:
    """Returns the probe's result for this checkout and any reference. Untimed probes overlap."""
    versions = [copy_current_version(context)]
    if context.reference:
        directory = context.scratch / "reference"
        versions.append(_copy_version(context.reference, directory, adapters.REFERENCE))
    workers = []
    with contextlib.ExitStack() as stack:
        for version in versions:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=context.scratch)))
            flags = prepare_train_flags(context, version, stage)
            flags += [f"--workdir={directory}/run", f"--config.train.precision={precision}"]
            cache = get_cache_directory(version, stage) if keep_cache else directory / "cache"
            shutil.rmtree(cache, ignore_errors=True)
            empty_caches = {"XDG_CACHE_HOME": str(cache), "JAX_COMPILATION_CACHE_DIR": None}
            worker = Worker(
                directory / version.directory.name,
                probes.run_probe,
                *(version, probe, flags, time.time()),
                environment=empty_caches,
            )
            workers.append(stack.enter_context(worker))
            if is_timed:
                worker.get_result()
        return [worker.get_result() for worker in workers]


def _write_corpus(context: BenchmarkContext, size: str) -> Path:
    """Writes Multi30k with the random store's image names and a short validation split."""
    directory = context.scratch / f"corpus-{size}"
    if not directory.exists():
        for name, line_count in (("train", None), ("val", _VALIDATION_SENTENCE_COUNTS[size])):
            split = context.read_split(name)
            images = [f"{index % IMAGE_COUNT}.jpg" for index in range(len(split))]
            files: Mapping[str, Sequence[str]] = {**split.text, "images": images}
            for suffix, lines in files.items():
                context.write_lines(directory / f"{name}.{suffix}", lines[:line_count])
    return directory


@functools.cache
def _write_store(version: probes.Version, size: str) -> Path:
    with Worker(version.directory / "write_store", probes.write_store, version, size) as worker:
        return worker.get_result()


def _join_values(values: Sequence[float], format_spec: str) -> str:
    return " / ".join(format(value, format_spec) for value in values)


def _compare_values(heading: str, values: Sequence[float], format_spec: str) -> TableRow:
    """Returns a cell with this checkout's value and the reference's, and one with their ratio."""
    cells = {heading: _join_values(values, format_spec)}
    if len(values) > 1:
        cells[f"{heading.partition(',')[0]}, ratio"] = f"{values[0] / values[1]:.2f}"
    return cells
