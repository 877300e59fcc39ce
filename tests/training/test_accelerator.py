"""Compares a GPU or TPU with the CPU. Run with `JAX_PLATFORMS=cuda,cpu`, or `tpu,cpu`."""

import functools

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from tests import tiny
from vgmt_jax.models.noise import DropoutRates, TrainingRng
from vgmt_jax.objectives.imagit import DiscriminatorLoss, GeneratorLoss, ImagiTLossWeights
from vgmt_jax.objectives.masked_lm import MaskedLMLoss
from vgmt_jax.objectives.masking import MaskingSettings
from vgmt_jax.objectives.translation import TranslationLoss
from vgmt_jax.training.data_parallel import DataParallel
from vgmt_jax.training.step import ComputeConfig, Update, compute_gradients

CASES = {
    "vtlm": ("masked_lm", functools.partial(MaskedLMLoss, settings=MaskingSettings())),
    "mmt": ("mmt", TranslationLoss),
    "gated_fusion": ("gated_fusion", TranslationLoss),
    "multimodal_attention": ("multimodal_attention", TranslationLoss),
    "generator": (
        "imagit",
        lambda model: GeneratorLoss(model, ImagiTLossWeights(), TranslationLoss(model)),
    ),
    "discriminator": ("imagit", functools.partial(DiscriminatorLoss, weights=ImagiTLossWeights())),
}


def compute_flat_gradients(case, device, precision):
    architecture, make_objective = CASES[case]
    model, variables = tiny.build_tiny_model(architecture)
    update = Update(make_objective(model), None, tuple(variables["params"]))
    compute_config, data_parallel = ComputeConfig(precision), DataParallel([device])

    def step(variables, batch):
        rng = TrainingRng(tiny.make_rng(8).keys, DropoutRates(0.1, 0.1, 0.1))
        with jax.default_matmul_precision(compute_config.matmul_precision):
            return compute_gradients(update, variables, batch, rng, compute_config)[0]

    grads = data_parallel.compile(step)(
        data_parallel.replicate(variables), tiny.make_batch(joined=case == "vtlm")
    )
    return np.asarray(ravel_pytree(grads)[0])


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs an accelerator")
@pytest.mark.parametrize("case", CASES)
def test_compute_gradients_on_an_accelerator_equals_the_cpu_with_dropout(case):
    expected = compute_flat_gradients(case, jax.devices("cpu")[0], "float32")
    for precision, tolerance in (("float32", 1e-4), ("bfloat16", 0.1)):
        actual = compute_flat_gradients(case, jax.devices()[0], precision)
        assert compute_relative_error(actual, expected) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("case", ["vtlm", "generator"])
def test_compute_gradients_with_bfloat16_activations_approximates_float32(case, monkeypatch):
    """Runs the operations that an accelerator would, on the CPU."""
    device = jax.devices("cpu")[0]
    expected = compute_flat_gradients(case, device, "float32")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    actual = compute_flat_gradients(case, device, "bfloat16")
    assert 1e-3 < compute_relative_error(actual, expected) < 0.1
