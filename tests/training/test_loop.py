"""Tests the loop with a model of one weight that counts its steps."""

import io
import os
import signal
import types

import numpy as np
import pytest
from clu.metrics import Average
from tqdm import tqdm

from vgmt_jax.errors import UserError
from vgmt_jax.training import metric_logger
from vgmt_jax.training.checkpoints import Checkpoint, Checkpointer, Progress
from vgmt_jax.training.loop import TrainingLoop
from vgmt_jax.training.loop_config import LoopConfig
from vgmt_jax.training.selection import SelectionMetric
from vgmt_jax.training.step import NUM_TOKENS, TrainState


class RecordingWriter(dict):
    def write_scalars(self, step, scalars):
        for name, value in scalars.items():
            self.setdefault(name, {})[step] = value

    def flush(self):
        pass


def make_metrics(loss, grad_norm=1.0):
    values = {"loss": loss, "optimizer/grad_norm": grad_norm, NUM_TOKENS: 100}
    return metric_logger.StepMetrics.pack(
        {name: Average(value, 1) for name, value in values.items()}
    )


def run_loop(directory, *, score_fn=float, loss_fn=float, writer=None, **config):
    """Returns the best weight, the last step and the stop reason. A batch is its step's index."""

    def step_fn(state, index):
        variables = {"weight": state.variables["weight"] + 1}
        return state._replace(step=state.step + 1, variables=variables), make_metrics(
            loss_fn(index)
        )

    variables = {"weight": np.zeros(())}
    checkpointer = Checkpointer(directory)
    loop = TrainingLoop(
        name="stage",
        config=LoopConfig(**{"num_steps": 20, "validate_every": 4, "log_every": 2} | config),
        step_fn=step_fn,
        fetch_state=lambda state: state,
        stream_batches=iter,
        validate=lambda variables: {"score": float(score_fn(variables["weight"]))},
        selection_metric=SelectionMetric("score", higher_is_better=True),
        save_model=lambda *_: None,
        checkpointer=checkpointer,
        writer=RecordingWriter() if writer is None else writer,
    )
    state = TrainState(np.zeros((), int), np.zeros((), int), variables, ())
    start = checkpointer.restore(Checkpoint(state, variables, Progress()))
    best_variables, progress, stop_reason = loop.run(start)
    return int(best_variables["weight"]), progress.step, stop_reason


def assert_resumes_at(directory, step):
    indices = []

    def record_index(index):
        indices.append(index)
        return 1

    assert run_loop(directory, loss_fn=record_index) == (20, 20, "schedule")
    assert indices == list(range(step, 20))


def test_loop_stops_early_and_keeps_the_best_variables(tmp_path):
    for _ in range(2):
        result = run_loop(tmp_path, score_fn=lambda weight: -abs(weight - 8), patience=2)
        assert result == (8, 16, "patience")


def test_loop_stops_early_on_a_constant_score(tmp_path):
    assert run_loop(tmp_path, score_fn=lambda weight: 100, patience=2) == (12, 12, "patience")


def test_loop_logs_mean_losses_and_validations(tmp_path):
    writer = RecordingWriter()
    assert run_loop(tmp_path, num_steps=5, writer=writer) == (5, 5, "schedule")
    assert list(writer.pop("throughput/tokens_per_second")) == [2, 4, 5]
    assert writer == {
        "train/loss": {2: 0.5, 4: 2.5, 5: 4},
        "optimizer/grad_norm": {2: 1, 4: 1, 5: 1},
        "val/score": {4: 4, 5: 5},
    }


def test_loop_does_not_checkpoint_the_extra_validation_at_max_steps(tmp_path):
    def compute_score(weight):
        return 100 if weight == 3 else weight

    assert run_loop(tmp_path, score_fn=compute_score, max_steps=3) == (3, 3, "cap")
    assert run_loop(tmp_path, score_fn=compute_score) == (20, 20, "schedule")


def test_loop_stops_on_a_nan_loss_and_keeps_the_last_valid_checkpoint(tmp_path):
    with pytest.raises(UserError, match="not finite at step 10"):
        run_loop(tmp_path, loss_fn=lambda index: np.nan if index == 9 else 1)
    assert Checkpointer(tmp_path).list_steps() == [8, 4]


def test_loop_saves_before_raising_sigint(tmp_path):
    def interrupt_seventh_step(index):
        if index == 6:
            os.kill(os.getpid(), signal.SIGINT)
        return 1

    with pytest.raises(KeyboardInterrupt):
        run_loop(tmp_path, loss_fn=interrupt_seventh_step)
    assert_resumes_at(tmp_path, 7)


def test_loop_resumes_from_the_checkpoint_before_a_corrupt_one(tmp_path):
    run_loop(tmp_path, max_steps=12)
    for path in (tmp_path / "12/arrays").rglob("*"):
        if path.is_file():
            path.write_bytes(b"")
    assert_resumes_at(tmp_path, 8)


def test_metric_logger_excludes_pauses_from_throughput_and_accepts_an_infinite_norm(monkeypatch):
    clock = types.SimpleNamespace(seconds=0, perf_counter=lambda: clock.seconds)
    monkeypatch.setattr(metric_logger, "time", clock)
    writer, bar = RecordingWriter(), tqdm(file=io.StringIO())
    logger = metric_logger.MetricLogger("stage", writer, bar, log_every=50, max_queued_steps=4)
    for steps in ([1, 2], [3, 4, 5]):
        for step in steps:
            clock.seconds += 2
            logger.add_step(step, make_metrics(1.5, grad_norm=np.inf))
        logger.flush()
        clock.seconds += 1000  # a validation
        logger.reset_throughput()
    assert writer["throughput/tokens_per_second"] == {2: 50, 5: 50}
    assert bar.postfix == "loss=1.500, tokens/s=50, grad_norm=inf"
