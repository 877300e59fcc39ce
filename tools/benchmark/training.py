"""Benchmarks training steps against PyTorch. Each round estimates an epoch's time from a sample."""

import collections
import functools
import math
import os
import pickle
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from tools.benchmark import adapters, comparison
from tools.benchmark.context import BenchmarkContext
from tools.benchmark.stages import SizedStage
from tools.benchmark.timing import RemoteObject, TableRow, Timing, run_in_subprocess
from tools.benchmark.training_job import BaselineJob, WorkloadSpec
from vgmt_jax import runtime

_MIN_SAMPLE_SECONDS = 0.4  # a faster step is repeated


class WorkloadSummary(NamedTuple):
    """The size of an epoch, and the resolved precision."""

    sentence_count: int
    token_count: int
    precision: str


class _SampleStep(NamedTuple):
    run: Callable[[], None]
    count: float  # the number of steps per epoch that it represents


class _EpochTimer:
    """Estimates an epoch's time. A subclass sets `samples` and `synchronize`."""

    samples: list[_SampleStep]
    synchronize: Callable[[], Any]  # waits for the device

    def warm_up(self) -> float:
        """Sets each sample's repeat count. Returns the extra seconds that first steps take."""
        cold_seconds = [self.time_step(sample.run, 1) for sample in self.samples]
        warm_seconds = [self.time_step(sample.run, 1) for sample in self.samples]
        self._repeat_counts = [math.ceil(_MIN_SAMPLE_SECONDS / seconds) for seconds in warm_seconds]
        if max(self._repeat_counts) > 1:
            self.estimate_epoch_seconds()  # the heap grows when steps first queue up
        return max(0, sum(cold_seconds) - sum(warm_seconds))

    def estimate_epoch_seconds(self) -> float:
        return sum(
            sample.count * self.time_step(sample.run, repeat_count)
            for sample, repeat_count in zip(self.samples, self._repeat_counts, strict=True)
        )

    def time_step(self, run_step: Callable[[], None], repeat_count: int) -> float:
        """Returns the mean seconds of `repeat_count` consecutive steps."""
        start_time = perf_counter()
        for _ in range(repeat_count):
            run_step()
        self.synchronize()
        return (perf_counter() - start_time) / repeat_count


class _JaxTimer(_EpochTimer):
    """Samples `vgmt train`'s step on one batch of each shape, which alone determines its time."""

    def __init__(self, flags: list[str], cache_directory: Path) -> None:
        os.environ["XDG_CACHE_HOME"] = str(cache_directory)
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        start_time = perf_counter()
        self._loop, self._state, sampler = adapters.prepare_loop(flags)
        self._startup_seconds = perf_counter() - start_time
        import jax

        self._input_seconds = collections.defaultdict(list)
        self.synchronize = lambda: jax.block_until_ready(self._state)
        self.samples = [
            _SampleStep(functools.partial(self._run_step, steps[0]), len(steps))
            for steps in sampler.group_by_shape(range(sampler.steps_per_epoch))
        ]

    def warm_up(self) -> float:
        return self._startup_seconds + super().warm_up()

    def estimate_input_seconds(self) -> float:
        """Returns the time to build an epoch's batches, which bounds the device's idle time."""
        samples = zip(self.samples, self._input_seconds.values(), strict=True)
        return sum(sample.count * np.median(seconds) for sample, seconds in samples)

    def _run_step(self, step: int) -> None:
        start_time = perf_counter()
        (inputs,) = self._loop.stream_batches(range(step, step + 1))
        self._input_seconds[step].append(perf_counter() - start_time)
        self._state, _ = self._loop.step_fn(self._state, inputs)


class _TorchTimer(_EpochTimer):
    """Samples the batches of the job that `prepare_workload` wrote."""

    def __init__(self, spec: WorkloadSpec, fused: bool, compiled: bool = False) -> None:
        runtime.configure_allocator()  # PyTorch benefits from it as much as JAX
        from tools.benchmark.baseline.trainer import Trainer

        job = read_job(spec)
        trainer = Trainer(job, fused=fused, compiled=compiled)
        count = job.steps_per_epoch / len(job.batches)
        self.samples = [
            _SampleStep(functools.partial(trainer.train_step, batch), count)
            for batch in job.batches
        ]
        self.synchronize = trainer.synchronize


def benchmark_small_models(context: BenchmarkContext) -> Iterator[TableRow]:
    """Benchmarks each selected stage at its default size."""
    return _benchmark_stages(context, "small")


def benchmark_paper_models(context: BenchmarkContext) -> Iterator[TableRow]:
    """Benchmarks each selected stage at the size in its paper."""
    return _benchmark_stages(context, "paper")


def prepare_workload(spec: WorkloadSpec) -> WorkloadSummary:
    """Writes the baseline's job to `spec.scratch`."""
    from tools.benchmark.workload import Workload

    workload = Workload(spec)
    _get_job_path(spec).write_bytes(pickle.dumps(workload.build_baseline_job()))
    return WorkloadSummary(
        sentence_count=len(workload.examples),
        token_count=int(workload.examples.get_lengths().sum()),
        precision=workload.compute_config.dtype.name,
    )


def read_job(spec: WorkloadSpec) -> BaselineJob:
    """Returns the job that `prepare_workload` wrote."""
    return pickle.loads(_get_job_path(spec).read_bytes())


def _get_job_path(spec: WorkloadSpec) -> Path:
    return spec.scratch / f"{spec.config}-{spec.stage}.pickle"


def _benchmark_stages(context: BenchmarkContext, size: str) -> Iterator[TableRow]:
    for title in context.stages:
        context.clear_compilation_cache()
        yield _benchmark_stage(context, SizedStage(title, size))


def _benchmark_stage(context: BenchmarkContext, stage: SizedStage) -> TableRow:
    spec = context.get_workload_spec(stage)
    summary = run_in_subprocess(prepare_workload, spec)
    fused, epoch_flops, peak_flops = run_in_subprocess(_profile_baseline, spec)
    version = comparison.copy_current_version(context)
    flags = comparison.prepare_train_flags(context, version, stage)
    flags.append(f"--workdir={tempfile.mkdtemp(dir=context.scratch)}")
    cache_directory = comparison.get_cache_directory(version, stage)
    is_precompiled = cache_directory.exists()  # by `benchmark_cold_start`
    timers = {
        "vgmt_jax": RemoteObject(_JaxTimer, flags, cache_directory),
        "Eager": RemoteObject(_TorchTimer, spec, fused),
    }
    if not context.skip_compiled:
        timers["Compiled"] = RemoteObject(_TorchTimer, spec, fused, True)
    timings = {name: Timing(timer.call_method("warm_up")) for name, timer in timers.items()}
    for _ in range(context.round_count):
        for name, timer in timers.items():
            timings[name].round_seconds.append(timer.call_method("estimate_epoch_seconds"))
    input_seconds = timers["vgmt_jax"].call_method("estimate_input_seconds")
    for name, timer in timers.items():
        timings[name].peak_gigabytes = timer.close()
    row = _format_row(stage.title, summary, timings, epoch_flops, peak_flops, input_seconds)
    if is_precompiled:  # these would omit vgmt_jax's compilation
        del row["Startup, s"], row["First epoch, s"], row["Peak GB"]
    return row


def _profile_baseline(spec: WorkloadSpec) -> tuple[bool, float, float]:
    """Returns whether fused attention is faster, an epoch's FLOPs, and the device's peak FLOP/s."""
    from tools.benchmark.baseline.trainer import Trainer

    job = read_job(spec)
    trainer = Trainer(job, fused=False)  # the FLOP counter omits fused attention on a CPU
    epoch_flops = job.steps_per_epoch * np.mean([trainer.count_flops(x) for x in job.batches])
    return _is_fused_attention_faster(spec), epoch_flops, _measure_peak_flops(job.precision)


def _is_fused_attention_faster(spec: WorkloadSpec) -> bool:
    def time_first_sample(fused: bool) -> float:
        timer = _TorchTimer(spec, fused)
        return min(timer.time_step(timer.samples[0].run, 1) for _ in range(2))

    return time_first_sample(fused=True) < time_first_sample(fused=False)


def _measure_peak_flops(precision: str) -> float:
    """Returns the FLOP/s of a large matmul, in the faster of JAX and PyTorch."""
    import jax
    import torch

    from vgmt_jax.ops.matmul import matmul

    device = torch.accelerator.current_accelerator(check_available=True)
    size = 8192 if device else 2048
    array, jitted_matmul = jax.numpy.ones((size, size), precision), jax.jit(matmul)
    tensor = torch.ones(size, size, dtype=getattr(torch, precision), device=device)
    functions = (
        lambda: jitted_matmul(array, array).block_until_ready(),
        lambda: (tensor @ tensor)[0, 0].item(),
    )
    seconds = min(min(timeit.repeat(function, number=1, repeat=20)) for function in functions)
    return 2 * size**3 / seconds


def _format_row(
    title: str,
    summary: WorkloadSummary,
    timings: dict[str, Timing],
    epoch_flops: float,
    peak_flops: float,
    input_seconds: float,
) -> TableRow:
    def join_cells(format_cell: Callable[[Timing], str]) -> str:
        return " / ".join(map(format_cell, timings.values()))

    vgmt, *baselines = timings.values()
    matmul_seconds = epoch_flops / peak_flops
    return {
        f"Training, {summary.precision}": title,
        **{
            name: timing.format_throughput(summary.sentence_count)
            for name, timing in timings.items()
        },
        "Speedup": f"{min(map(vgmt.compute_speedup, baselines)):.2f}",
        "vgmt_jax, tokens/s": f"{summary.token_count / vgmt.median_seconds:,.0f}",
        "Startup, s": join_cells(lambda timing: f"{timing.warmup_seconds:.0f}"),
        "First epoch, s": join_cells(
            lambda timing: f"{timing.warmup_seconds + timing.median_seconds:.0f}"
        ),
        "Peak GB": join_cells(lambda timing: f"{timing.peak_gigabytes:.1f}"),
        "FLOP utilization": join_cells(
            lambda timing: f"{matmul_seconds / timing.median_seconds:.0%}"
        ),
        "Peak GFLOP/s": f"{peak_flops / 1e9:,.0f}",
        "Input time": f"{input_seconds / vgmt.median_seconds:.1%}",
    }
