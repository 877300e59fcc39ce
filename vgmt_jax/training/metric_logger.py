"""Averages the training metrics, and reports them to TensorBoard and the progress bar."""

import collections
import dataclasses
import time
from collections.abc import Iterable, Mapping
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from vgmt_jax.errors import UserError
from vgmt_jax.training.step import NUM_TOKENS, OPTIMIZER_PREFIX, Metrics


class ScalarWriter(Protocol):
    """The part of `SummaryWriter` that the training loop uses."""

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None: ...
    def flush(self) -> None: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepMetrics:
    """All metrics of a step in one array, since each output buffer costs the host time."""

    values: jax.Array  # [num_metrics, 2]: the total and the count
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def pack(cls, metrics: Metrics) -> Self:
        pairs = [(metric.total, metric.count) for metric in metrics.values()]
        return cls(jnp.array(pairs, jnp.float32), tuple(metrics))


class MetricLogger:
    """Reads each step's metrics a few steps late, so that the devices always have work queued.

    Args:
        name: The stage's name, for error messages.
        writer: Receives the means of the metrics every `log_every` steps.
        bar: Advances by one for each step that is read.
        log_every: The number of steps between two writes.
        max_queued_steps: The number of steps that may be dispatched but not read.
    """

    def __init__(
        self, name: str, writer: ScalarWriter, bar: tqdm, log_every: int, max_queued_steps: int
    ) -> None:
        self._name = name
        self._writer = writer
        self._bar = bar
        self._log_every = log_every
        self._max_queued_steps = max_queued_steps
        self._last_step = 0
        self._queued: collections.deque[tuple[int, StepMetrics]] = collections.deque()
        self._unlogged: list[StepMetrics] = []
        self.reset_throughput()

    def add_step(self, step: int, metrics: StepMetrics) -> None:
        """Queues the device metrics of a step that has been dispatched."""
        self._last_step = step
        self._queued.append((step, metrics))
        if len(self._queued) > self._max_queued_steps:
            self._read_oldest()

    def flush(self) -> None:
        """Waits for all queued steps, and logs at the last."""
        while self._queued:
            self._read_oldest()
        if self._unlogged:
            self._log(self._last_step)

    def reset_throughput(self) -> None:
        """Restarts the measurement of tokens per second. Call it when no step is queued.

        Throughput is measured from here, not from the previous log: a queued step may have finished
        long before it is read, so the interval between two reads can be arbitrarily short.
        """
        self._start_time = time.perf_counter()
        self._num_tokens = 0

    def _read_oldest(self) -> None:
        step, metrics = self._queued.popleft()
        metrics.values.block_until_ready()
        self._unlogged.append(metrics)
        self._bar.update()
        if step % self._log_every == 0:
            self._log(step)

    def _log(self, step: int) -> None:
        means = average_metrics(self._unlogged)
        self._num_tokens += round(means.pop(NUM_TOKENS) * len(self._unlogged))
        self._unlogged = []
        optimizer_names = [name for name in means if name.startswith(OPTIMIZER_PREFIX)]
        optimizer_means = {name: means.pop(name) for name in optimizer_names}
        check_finite(self._name, means.values(), "the loss", step)
        tokens_per_second = self._num_tokens / (time.perf_counter() - self._start_time)

        scalars = {f"train/{name}": value for name, value in means.items()} | optimizer_means
        scalars["throughput/tokens_per_second"] = tokens_per_second
        self._writer.write_scalars(step, scalars)

        # A narrow terminal truncates the line, so the losses come first.
        postfix = {name: f"{value:.3f}" for name, value in means.items() if name.endswith("loss")}
        postfix["tokens/s"] = f"{tokens_per_second:.0f}"
        for name, value in optimizer_means.items():
            label = name.removeprefix(OPTIMIZER_PREFIX).replace("learning_rate", "lr")
            postfix[label] = f"{value:.3g}"
        self._bar.set_postfix(postfix, refresh=False)


def average_metrics(batch_metrics: Iterable[StepMetrics]) -> dict[str, float]:
    """Returns each metric's mean over the batches, weighted by its counts, unless all are 0."""
    values_by_names = collections.defaultdict(list)
    for metrics in batch_metrics:
        values_by_names[metrics.names].append(metrics.values)
    sums: dict[str, np.ndarray] = {}
    for names, values in values_by_names.items():
        for name, pair in zip(names, np.array(values, np.float64).sum(axis=0), strict=True):
            sums[name] = sums.get(name, 0) + pair
    return {name: float(total / count) for name, (total, count) in sums.items() if count}


def check_finite(stage_name: str, values: Iterable[object], description: str, step: int) -> None:
    """Raises UserError if a scalar or an array in `values` contains NaN or infinity."""
    if not all(np.isfinite(np.asarray(value)).all() for value in values):
        raise UserError(
            f"{stage_name}: {description} is not finite at step {step}; the last valid checkpoint "
            "is kept. Try a lower learning rate, in a new work directory"
        )
