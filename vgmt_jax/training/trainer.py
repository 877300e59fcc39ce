"""The entry point of training: compiles the steps, restores a checkpoint and runs the loop."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from vgmt_jax import distributed
from vgmt_jax.data.records import Batch
from vgmt_jax.data.sampler import HostShard
from vgmt_jax.models.base import Variables
from vgmt_jax.models.noise import DropoutRates
from vgmt_jax.objectives.base import Objective
from vgmt_jax.training.batch_feed import BatchFeed, BatchSource
from vgmt_jax.training.checkpoints import Checkpoint, Checkpointer, Progress
from vgmt_jax.training.compiled_step import CompiledStep
from vgmt_jax.training.data_parallel import DataParallel
from vgmt_jax.training.loop import StopReason, TrainingLoop
from vgmt_jax.training.loop_config import LoopConfig
from vgmt_jax.training.metric_logger import StepMetrics, average_metrics
from vgmt_jax.training.selection import SelectionMetric
from vgmt_jax.training.step import (
    ComputeConfig,
    Update,
    validation_step,
)
from vgmt_jax.training.summary_writer import open_summary_writer

logger = logging.getLogger(__name__)

_PRECOMPILED_STEPS = 500  # the batch shapes of this many steps are compiled before the first


class TrainingResult(NamedTuple):
    """The variables of the best validation, the final progress, and why training stopped."""

    best_variables: Variables
    progress: Progress
    stop_reason: StopReason


def get_host_shard(compute_config: ComputeConfig) -> HostShard:
    """Returns this process's shard of a batch that divides into all devices' microbatches."""
    batch_multiple = jax.device_count() * compute_config.accumulate
    return HostShard(batch_multiple, distributed.process_index, distributed.process_count)


def run_training(
    *,
    name: str,
    updates: Sequence[Update],
    variables: Variables,
    seed: int,
    dropout: DropoutRates,
    compute_config: ComputeConfig,
    loop_config: LoopConfig,
    train_batches: BatchSource,
    val_batches: BatchSource,
    compute_validation_metrics: Callable[[Variables], dict[str, float]],
    selection_metric: SelectionMetric,
    save_model: Callable[[Variables, Variables, int], None],
    checkpoint_directory: Path,
    log_directory: Path,
) -> TrainingResult:
    """Trains one stage, resuming from its latest checkpoint. Every process must call it.

    Args:
        name: The stage's name, for log lines and the progress bar.
        updates: Applied in order in each step. Validation evaluates the last one's objective.
        variables: The initial variables, identical on every process.
        seed: The seed of all random streams in the training step.
        dropout: The dropout probabilities.
        compute_config: The precision, gradient accumulation and device mapping.
        loop_config: When to validate, log, save and stop.
        train_batches: The training split.
        val_batches: The validation split, of which one epoch is evaluated.
        compute_validation_metrics: Computes further metrics, such as BLEU, from host variables.
            Every process calls it. The objective's metric is kept where both have the same name.
        selection_metric: The validation metric that selects the best variables.
        save_model: Called on every process as `save_model(best, latest, step)` after each
            validation, and on an interruption before the first.
        checkpoint_directory: Holds the Orbax checkpoints; local or in a bucket.
        log_directory: Receives the TensorBoard events; local or in a bucket.

    Returns:
        The result. The caller saves `best_variables`: a stage that resumes at its last step does
        not call `save_model` again.
    """
    data_parallel = DataParallel(mapper=compute_config.mapper)
    feed = BatchFeed(train_batches, data_parallel)
    step_fn = CompiledStep(
        updates, dropout, compute_config, data_parallel, variables, feed.resident_data
    )
    checkpointer = Checkpointer(checkpoint_directory)
    start = checkpointer.restore(
        Checkpoint(step_fn.create_state(variables, seed), variables, Progress())
    )
    if start.progress.step:
        logger.info("%s: resumes at step %d", name, start.progress.step)
    start = start._replace(state=step_fn.put_state(start.state))

    next_steps = range(start.progress.step, loop_config.last_step)[:_PRECOMPILED_STEPS]
    step_groups = train_batches.sampler.group_by_shape(next_steps)
    step_fn.precompile(start.state, (feed.get_inputs(steps[0]) for steps in step_groups))
    validate = _build_validator(
        updates[-1].objective, compute_config, val_batches, compute_validation_metrics
    )
    with open_summary_writer(log_directory) as writer:
        loop = TrainingLoop(
            name=name,
            config=loop_config,
            step_fn=writer.wrap_with_profiler(step_fn, loop_config.profile_steps),
            fetch_state=step_fn.fetch_state,
            stream_batches=feed.stream,
            validate=validate,
            selection_metric=selection_metric,
            save_model=save_model,
            checkpointer=checkpointer,
            writer=writer,
        )
        return TrainingResult(*loop.run(start))


def _build_validator(
    objective: Objective,
    compute_config: ComputeConfig,
    batches: BatchSource,
    compute_extra_metrics: Callable[[Variables], dict[str, float]],
) -> Callable[[Variables], dict[str, float]]:
    data_parallel = DataParallel(mapper=compute_config.mapper)

    @data_parallel.compile
    def step_fn(variables: Variables, batch: Batch) -> StepMetrics:
        return StepMetrics.pack(validation_step(objective, compute_config, variables, batch))

    def validate(variables: Variables) -> dict[str, float]:
        replicated = data_parallel.replicate(variables)
        stream = batches.stream(range(batches.sampler.steps_per_epoch))
        metrics = average_metrics(step_fn(replicated, batch) for batch in stream)
        for name, value in compute_extra_metrics(variables).items():
            metrics.setdefault(name, value)
        # All processes must agree on the best step and on when to stop.
        return distributed.run_on_main_process(lambda: metrics)

    return validate
