"""The training loop of every stage: steps, validation, early stopping, checkpoints and signals."""

import contextlib
import dataclasses
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import numpy as np
from tqdm import tqdm

from vgmt_jax import distributed
from vgmt_jax.metrics.formatting import format_scores
from vgmt_jax.models.base import Variables
from vgmt_jax.progress import create_progress_bar
from vgmt_jax.training.checkpoints import Checkpoint, Checkpointer, Progress
from vgmt_jax.training.loop_config import LoopConfig
from vgmt_jax.training.metric_logger import MetricLogger, ScalarWriter, StepMetrics, check_finite
from vgmt_jax.training.selection import SelectionMetric
from vgmt_jax.training.step import TrainState

logger = logging.getLogger(__name__)

# Stored in run.json. "cap" means that `max_steps` was reached.
type StopReason = Literal["schedule", "patience", "cap"]


@dataclasses.dataclass(frozen=True)
class TrainingLoop:
    """Runs a compiled step over a stream of batches.

    Attributes:
        name: The stage's name, for log lines and the progress bar.
        config: When to validate, log, save and stop.
        step_fn: Maps a state and inputs to the next state and metrics. It may donate the state.
        fetch_state: Converts the state of `step_fn` to a `TrainState` in host memory.
        stream_batches: Yields the inputs of each step in a range.
        validate: Computes the validation metrics of host variables.
        selection_metric: The validation metric that selects the best variables.
        save_model: Called as `save_model(best, latest, step)` after each validation.
        checkpointer: Saves the checkpoints.
        writer: Receives the training and validation metrics.
    """

    name: str
    config: LoopConfig
    step_fn: Callable[[Any, Any], tuple[Any, StepMetrics]]
    fetch_state: Callable[[Any], TrainState]
    stream_batches: Callable[[range], Iterator[Any]]
    validate: Callable[[Variables], dict[str, float]]
    selection_metric: SelectionMetric
    save_model: Callable[[Variables, Variables, int], None]
    checkpointer: Checkpointer
    writer: ScalarWriter

    def run(self, checkpoint: Checkpoint) -> tuple[Variables, Progress, StopReason]:
        """Trains from `checkpoint`, whose `state` is that of `step_fn`.

        Returns:
            The best variables, the progress and the stop reason.
        """
        progress = checkpoint.progress  # updated in place
        if not self._should_stop_early(progress):
            checkpoint = self._train(checkpoint)
        if self._should_stop_early(progress):
            return checkpoint.best_variables, progress, "patience"
        if progress.step not in progress.validations:
            # After the last save: a run with a higher `max_steps` must not restore this validation.
            checkpoint = self._run_validation(checkpoint)
        if progress.step < self.config.num_steps:
            return checkpoint.best_variables, progress, "cap"
        return checkpoint.best_variables, progress, "schedule"

    def _train(self, checkpoint: Checkpoint) -> Checkpoint:
        """Runs the steps. On SIGTERM or SIGINT to any process, saves and then raises the signal."""
        progress = checkpoint.progress
        total = max(self.config.last_step, progress.step)
        with (
            _defer_signals() as signals,
            create_progress_bar(self.name, total, "step", progress.step) as bar,
        ):
            try:
                checkpoint = self._run_steps(checkpoint, bar, signals)
            finally:
                self.checkpointer.wait_until_finished()
        signal_number = max(distributed.all_gather_object(max(signals, default=0)))
        if not signal_number:
            return checkpoint
        if not progress.validations:
            variables = self.fetch_state(checkpoint.state).variables
            self.save_model(variables, variables, progress.step)
        logger.info("%s: saved at step %d; the same command resumes", self.name, progress.step)
        signal.raise_signal(signal_number)
        raise KeyboardInterrupt  # even if the handler returns, the stage must not appear finished

    def _run_steps(self, checkpoint: Checkpoint, bar: tqdm, signals: list[int]) -> Checkpoint:
        progress, config = checkpoint.progress, self.config
        last_save_time = time.monotonic()
        start_time = last_save_time - progress.seconds
        # On a CPU, each queued step holds its temporary buffers while it waits.
        max_queued_steps = 0 if jax.default_backend() == "cpu" else 4
        poll_signals = distributed.DelayedMax(max_queued_steps)
        metric_logger = MetricLogger(
            self.name, self.writer, bar, config.log_every, max_queued_steps
        )
        for batch in self.stream_batches(range(progress.step, config.last_step)):
            state, metrics = self.step_fn(checkpoint.state, batch)
            checkpoint = checkpoint._replace(state=state)
            progress.step += 1
            metric_logger.add_step(progress.step, metrics)
            self.checkpointer.check_for_errors()

            should_validate = config.is_validation_step(progress.step)
            is_interrupted = poll_signals(max(signals, default=0)) > 0
            is_save_due = time.monotonic() - last_save_time > config.checkpoint_seconds
            is_last_step = progress.step == config.last_step
            if should_validate or is_interrupted or is_save_due or is_last_step:
                metric_logger.flush()
                self._check_weights(checkpoint)
                if should_validate:
                    with bar.external_write_mode():
                        checkpoint = self._run_validation(checkpoint)
                last_save_time = time.monotonic()
                progress.seconds = last_save_time - start_time
                self.checkpointer.save(checkpoint._replace(state=self.fetch_state(state)))
                self.writer.flush()
                metric_logger.reset_throughput()
            if is_interrupted or (should_validate and self._should_stop_early(progress)):
                break
        return checkpoint

    def _check_weights(self, checkpoint: Checkpoint) -> None:
        weights = jax.tree.leaves(self.fetch_state(checkpoint.state).variables)
        check_finite(self.name, weights, "a weight", checkpoint.progress.step)

    def _run_validation(self, checkpoint: Checkpoint) -> Checkpoint:
        progress = checkpoint.progress
        # A copy, since the next step overwrites the state.
        variables = jax.tree.map(np.array, self.fetch_state(checkpoint.state).variables)
        metrics = self.validate(variables)
        check_finite(self.name, metrics.values(), "the validation loss", progress.step)
        logger.info("%s, step %d: validation  %s", self.name, progress.step, format_scores(metrics))
        scalars = {f"val/{name}": value for name, value in metrics.items()}
        self.writer.write_scalars(progress.step, scalars)
        best_metrics = progress.validations.get(progress.best_step)
        if self.selection_metric.is_improvement(metrics, best_metrics):
            progress.best_step = progress.step
            checkpoint = checkpoint._replace(best_variables=variables)
        progress.validations[progress.step] = metrics
        self.save_model(checkpoint.best_variables, variables, progress.step)
        return checkpoint

    def _should_stop_early(self, progress: Progress) -> bool:
        """A tie replaces the best variables with later ones, but does not reset the patience."""
        if not progress.validations or not self.config.patience:
            return False
        metric_name = self.selection_metric.name
        values = [metrics[metric_name] for metrics in progress.validations.values()]
        first_best_index = values.index(progress.validations[progress.best_step][metric_name])
        return len(values) - 1 - first_best_index >= self.config.patience


@contextlib.contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Yields a list that collects SIGTERM and SIGINT, so that the loop can save before it exits."""
    received: list[int] = []
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in (signal.SIGTERM, signal.SIGINT):
            previous_handlers[number] = signal.signal(
                number, lambda signal_number, _frame: received.append(signal_number)
            )
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
