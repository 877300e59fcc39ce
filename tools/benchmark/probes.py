"""Each probe runs `vgmt train` in a `Worker`, and ends the process when it has its measurement.

Nothing here imports vgmt_jax or JAX before `run_probe` has selected the version.
"""

import functools
import itertools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tools.benchmark import h100, hlo_cost
from tools.benchmark.adapters import Adapter, skip_initialization, wrap_function
from tools.benchmark.stages import write_random_store
from tools.benchmark.timing import get_peak_gigabytes
from tools.benchmark.worker import finish_worker, wait_for_turn


class Version(NamedTuple):
    """A directory that contains `vgmt_jax` and `configs`, and the names that this code has."""

    directory: Path
    adapter: Adapter


class H100Cost(NamedTuple):
    """The means over the steps of the compiled shapes."""

    cost: hlo_cost.ProgramCost
    token_count: float  # source and target, without padding


class LoopTimes(NamedTuple):
    """The mean seconds of a step in each window of steps."""

    cpu_seconds: list[float]  # of all threads
    wall_seconds: list[float]
    steps_per_epoch: int
    startup_seconds: float  # from the start of the process to the first logged step


class ColdStart(NamedTuple):
    """The costs of a process that trains one step of each shape, and then validates."""

    shape_count: int
    start_seconds: float
    validation_seconds: float
    peak_gigabytes: float


def write_store(version: Version, size: str) -> Path:
    """Writes the random store of `size` in the version's format, and returns its directory."""
    sys.path.insert(0, str(version.directory))
    return write_random_store(version.directory, size)


def run_probe(
    version: Version,
    install_probe: Callable[[Adapter, float], None],
    flags: list[str],
    start: float,
) -> None:
    """Runs `vgmt train` with a probe.

    Args:
        version: The code to run.
        install_probe: Takes the version's adapter and `start`, and wraps the version's functions.
        flags: The flags of `vgmt train`.
        start: The value of `time.time()` just before this process was started.
    """
    sys.path.insert(0, str(version.directory))
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    install_probe(version.adapter, start)
    wrap_function(version.adapter.check_captioner, lambda *_: None)
    from vgmt_jax.main import main

    sys.exit(f"`vgmt train` ended with status {main(['train', *flags])} before the measurement")


def install_h100_probe(adapter: Adapter, _start: float, *, all_shapes: bool) -> None:
    """Compiles the step of each shape, or of the most frequent, and finishes with `H100Cost`."""
    device = h100.load_h100()

    def measure(_original: Any, *arguments: Any, **keywords: Any) -> None:
        step_groups, get_text_batch, lower_step = adapter.get_step_programs(
            device, *arguments, **keywords
        )
        if not all_shapes:
            step_groups = [max(step_groups, key=len)]
        costs = []
        for steps in step_groups:
            texts = [program.compile().as_text() for program in lower_step(steps[0])]
            costs.append(hlo_cost.sum_costs([hlo_cost.count_cost(text) for text in texts]))
        all_steps = list(itertools.chain.from_iterable(step_groups))
        cost = hlo_cost.sum_costs(costs, [len(steps) / len(all_steps) for steps in step_groups])
        token_counts = [_count_tokens(get_text_batch(step)) for step in all_steps]
        finish_worker(H100Cost(cost, float(np.mean(token_counts))))

    skip_initialization(adapter)
    wrap_function(adapter.train_stage, measure)


def install_loop_probe(adapter: Adapter, start: float, *, marks: range, is_empty: bool) -> None:
    """Times the training loop, and finishes with `LoopTimes`.

    Args:
        adapter: The version's names.
        start: The time at which the process started.
        marks: Steps at which the loop logs. It waits for its turn at the first. The windows are the
            intervals between the others.
        is_empty: Whether to replace the step by one that computes nothing.
    """
    cpu_times, wall_times, epoch_lengths, log_times = [], [], [], []

    def record_mark(write_scalars: Any, step: int, scalars: Any) -> None:
        write_scalars(step, scalars)
        log_times.append(time.time())
        if step == marks[0]:
            wait_for_turn()
        elif step in marks:
            cpu_times.append(time.process_time())
            wall_times.append(time.perf_counter())
        if step == marks[-1]:
            seconds = (np.diff([cpu_times, wall_times]) / marks.step).tolist()
            finish_worker(LoopTimes(*seconds, epoch_lengths[0], log_times[0] - start))

    def init_loop(original: Any, loop: Any, *, writer: Any, **keywords: Any) -> None:
        writer.write_scalars = functools.partial(record_mark, writer.write_scalars)
        original(loop, writer=writer, **keywords)

    def shuffle_epoch(original: Any, *arguments: Any) -> Any:
        batches = original(*arguments)
        epoch_lengths.append(len(batches))
        return batches

    if is_empty:
        _empty_train_step(adapter)
        skip_initialization(adapter)
    wrap_function(adapter.shuffle_epoch, shuffle_epoch)
    wrap_function(adapter.init_loop, init_loop)


def install_cold_start_probe(adapter: Adapter, start: float) -> None:
    """Starts the epoch with a batch of each shape, validates, and finishes with `ColdStart`."""
    samplers, shape_counts = [], []

    def record_sampler(original: Any, sampler: Any, *arguments: Any, **keywords: Any) -> None:
        original(sampler, *arguments, **keywords)
        samplers.append(sampler)

    def shuffle_epoch(original: Any, *arguments: Any) -> Any:
        batches = original(*arguments)
        last_indices = set({shape: index for index, (shape, _) in enumerate(batches)}.values())
        shape_counts.append(len(last_indices))
        order = sorted(range(len(batches)), key=lambda index: index not in last_indices)
        return [batches[index] for index in order]

    def init_loop_config(original: Any, config: Any, **keywords: Any) -> None:
        getattr(samplers[0], shuffle_name)(0)  # the training split's, which sets `shape_counts[0]`
        limits = dict.fromkeys(("validate_every", adapter.max_steps_keyword), shape_counts[0])
        original(config, **(keywords | limits))

    def measure(validate: Any, variables: Any) -> None:
        import jax

        jax.block_until_ready(variables)
        validation_start = time.time()
        validate(variables)
        seconds = validation_start - start, time.time() - validation_start
        finish_worker(ColdStart(shape_counts[0], *seconds, get_peak_gigabytes()))

    def init_loop(original: Any, loop: Any, *, validate: Any, **keywords: Any) -> None:
        original(loop, validate=functools.partial(measure, validate), **keywords)

    sampler_name, _, shuffle_name = adapter.shuffle_epoch.rpartition(".")
    wrap_function(f"{sampler_name}.__init__", record_sampler)
    wrap_function(adapter.shuffle_epoch, shuffle_epoch)
    wrap_function(adapter.init_loop_config, init_loop_config)
    wrap_function(adapter.init_loop, init_loop)


def _count_tokens(batch: Any) -> int:
    sides = [side for side in (batch.source, batch.target) if side is not None]
    return sum(np.count_nonzero(side.segments) for side in sides)


def _empty_train_step(adapter: Adapter) -> None:
    """The step keeps its arguments and the structure of its metrics, and reads a few elements."""
    import jax
    import jax.numpy as jnp

    metric_shapes = []  # the same for every batch shape, so the real step is traced once

    def run_empty_step(original: Any, *arguments: Any, **keywords: Any) -> Any:
        *_, state, batch = arguments
        if not metric_shapes:
            metric_shapes.append(jax.eval_shape(lambda: original(*arguments, **keywords)[1]))
        # JAX would not pass an unused array to the program.
        elements = [
            array[(0,) * array.ndim].astype(jnp.float32) for array in jax.tree.leaves(batch)
        ]
        value = 1 + (sum(elements) > 0)
        metrics = jax.tree.map(lambda leaf: jnp.full_like(leaf, value), metric_shapes[0])
        return state._replace(step=state.step + 1), metrics

    wrap_function(adapter.train_step, run_empty_step)
