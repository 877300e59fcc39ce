import dataclasses
import functools

import jax
import numpy as np
import pytest
from clu.metrics import Average

from tests import tiny
from vgmt_jax.models.noise import DropoutRates
from vgmt_jax.objectives.base import LossOutput
from vgmt_jax.objectives.translation import TranslationLoss
from vgmt_jax.tokenization.tokenizer import PAD
from vgmt_jax.training.optimizers import OptimizerSettings
from vgmt_jax.training.step import (
    NUM_TOKENS,
    ComputeConfig,
    count_tokens,
    create_train_state,
    train_step,
)
from vgmt_jax.training.updates import UpdateSpec, build_update


def compile_step(updates, num_devices=1):
    step = functools.partial(train_step, updates, DropoutRates(0.1), ComputeConfig("float32"))
    return tiny.jit_on_devices(step, num_devices)


def compute_quadratic_loss(variables, batch, rng):
    """The gradient of this loss is the parameters themselves."""
    total = sum((leaf**2).sum() / 2 for leaf in jax.tree.leaves(variables["params"]))
    return LossOutput({"loss": Average(total, np.int32(1))}, {"loss": 1.0})


def test_train_step_reports_learning_rates_and_gradient_norm_of_each_group():
    values = {"a": 3, "b": 4, "c": 12}
    params = {name: {"kernel": np.float32([[value]])} for name, value in values.items()}
    frozen = OptimizerSettings(0.0, clip_norm=1.0)
    muon = OptimizerSettings(0.1, muon_rate=0.2, schedule="constant", warmup_steps=4)
    specs = [
        UpdateSpec(compute_quadratic_loss, {("a", "b"): frozen, ("c",): frozen}),
        UpdateSpec(compute_quadratic_loss, {("c",): muon}),
    ]
    updates = [build_update(spec, 100, 10) for spec in specs]
    state = create_train_state({"params": params}, updates, seed=0)
    step, batch = compile_step(updates, num_devices=2), tiny.make_batch()
    state, first = step(state, batch)
    _, second = step(jax.device_get(state), batch)
    assert {name: float(metric.compute()) for name, metric in first.items()} == pytest.approx(
        {
            "loss": 84.5,
            "optimizer/grad_norm/model": 5,
            "optimizer/grad_norm/c": 12,
            "optimizer/grad_norm/c.2": 12,
            "optimizer/learning_rate/model": 0,
            "optimizer/learning_rate/c": 0,
            "optimizer/learning_rate/c.2": 0.025,
            "optimizer/muon_learning_rate/c.2": 0.05,
        }
    )
    assert second["optimizer/learning_rate/c.2"].compute() == pytest.approx(0.05)


@pytest.mark.slow
def test_train_step_gives_identical_state_with_and_without_optimizer_metrics():
    model, variables = tiny.build_tiny_model("nmt")
    optimizers = {tuple(variables["params"]): OptimizerSettings(muon_rate=0.01)}
    update = build_update(UpdateSpec(TranslationLoss(model), optimizers), 100, 10)
    state, batch = create_train_state(variables, [update], seed=0), tiny.make_batch()
    actual, metrics = compile_step([update])(state, batch)
    expected, _ = compile_step([dataclasses.replace(update, groups=())])(state, batch)
    assert {"optimizer/learning_rate", "optimizer/grad_norm"} < metrics.keys()
    tiny.assert_close(actual, expected, tolerance=0)


def test_count_tokens_sums_both_sides_over_devices_without_padding():
    batch = tiny.make_batch(slots=[[0], [1], [2], [-1]])
    metrics = tiny.jit_on_devices(lambda _, batch: count_tokens(batch), 2)((), batch)
    expected = (batch.source.tokens != PAD).sum() + (batch.target.tokens != PAD).sum()
    assert metrics[NUM_TOKENS].total == expected
