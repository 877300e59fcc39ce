import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import tiny
from tests.models.doubly_attentive import build_doubly_attentive_model
from vgmt_jax.errors import UserError
from vgmt_jax.models.architectures.imagit import ImagiT
from vgmt_jax.models.architectures.masked_lm import MaskedLanguageModel
from vgmt_jax.models.architectures.nmt import NMTModel
from vgmt_jax.models.auxiliary import add_loss, log_value
from vgmt_jax.models.noise import DropoutRates
from vgmt_jax.objectives.imagit import GeneratorLoss, ImagiTLossWeights
from vgmt_jax.objectives.masked_lm import MaskedLMLoss
from vgmt_jax.objectives.masking import MaskingSettings
from vgmt_jax.objectives.translation import TranslationLoss
from vgmt_jax.training.step import ComputeConfig, Update, create_train_state, train_step

BATCH = tiny.make_batch(4)


def run_train_step(compute_config, num_devices=1):
    """With zero weights each gate is 1/2, and only the auxiliary loss gives it a gradient."""
    model, variables = build_doubly_attentive_model(gate_weight=3.0)
    updates = [Update(TranslationLoss(model), optax.sgd(1.0), ("decoder",))]
    state = create_train_state(jax.tree.map(np.zeros_like, variables), updates, 0)
    step = functools.partial(train_step, updates, DropoutRates(), compute_config)
    return tiny.jit_on_devices(step, num_devices)(state, BATCH)


@pytest.mark.parametrize(
    ("compute_config", "num_devices"),
    [
        (ComputeConfig("float32"), 1),
        (ComputeConfig("bfloat16", accumulate=2, rematerialize=True), 2),
    ],
)
def test_add_loss_minimizes_weighted_global_mean(compute_config, num_devices):
    state, metrics = run_train_step(compute_config, num_devices)
    assert set(state.variables) == {"params"}
    assert metrics["gate_loss"].count == 2 * (BATCH.target.segments > 0).sum()
    assert metrics["gate_loss"].compute() == pytest.approx(0.25)
    assert metrics["gate"].compute() == pytest.approx(0.5)
    # The derivative of sigmoid(b)**2 at 0 is 1/4, and each of the two layers has half of the mean.
    for layer in ("layers_0", "layers_1"):
        bias = state.variables["params"]["decoder"][layer]["gate"]["bias"]
        assert bias[0] == pytest.approx(-3.0 * 0.25 / 2, rel=0.02)


def test_add_loss_leaves_no_initial_variable():
    model, _ = build_doubly_attentive_model()
    assert set(model.get_variable_shapes()) == {"params"}


def compute_loss_shapes(architecture, record):
    """Traces the architecture's objective for validation, calling `record` in `embed`."""
    base_type = {"nmt": NMTModel, "masked_lm": MaskedLanguageModel, "imagit": ImagiT}[architecture]

    class RecordingModel(base_type):
        def embed(self, text, rng):
            states = super().embed(text, rng)
            record(self, states.vectors, text.segments > 0)
            return states

    shipped, variables = tiny.build_tiny_model(architecture)
    model = RecordingModel(shipped.spec, options=shipped.options)
    objective = {
        "nmt": TranslationLoss(model),
        "masked_lm": MaskedLMLoss(model, MaskingSettings()),
        "imagit": GeneratorLoss(model, ImagiTLossWeights(), TranslationLoss(model)),
    }[architecture]
    outputs = []
    jax.eval_shape(
        tiny.jit_on_devices(lambda *inputs: outputs.append(objective(*inputs, None))),
        variables,
        BATCH,
    )
    return outputs[0]


@pytest.mark.parametrize("architecture", ["nmt", "masked_lm", "imagit"])
def test_objectives_include_auxiliary_outputs(architecture):
    def record(module, values, mask):
        add_loss(module, "norm", values**2, mask, 0.5)
        log_value(module, "encoder", values, mask)  # also the name of a submodule

    output = compute_loss_shapes(architecture, record)
    assert {"norm_loss", "encoder"} <= set(output.metrics)
    assert output.weights["norm_loss"] == 0.5
    assert "encoder" not in output.weights


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (lambda m, x, mask: add_loss(m, "translation", x, mask), "the objective's metrics"),
        (lambda m, x, mask: [add_loss(m, "a", x, mask, w) for w in (1, 2)], "weight=2.0"),
        (lambda m, x, mask: add_loss(m, "a", x, mask, jnp.ones(())), "Python number"),
        (lambda m, x, mask: log_value(m, "a", x.mean(), mask), r"values has shape \(\)"),
    ],
)
def test_auxiliary_outputs_reject_misuse(record, message):
    with pytest.raises(UserError, match=message):
        compute_loss_shapes("nmt", record)


def test_add_loss_traces_nothing_in_inference():
    class Identity(nn.Module):
        def __call__(self, x, mask):
            add_loss(self, "value", x, mask)
            return x

    assert not jax.make_jaxpr(Identity().apply)({}, np.ones(2), np.ones(2, bool)).eqns
