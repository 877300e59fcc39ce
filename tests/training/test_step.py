import functools

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from tests import tiny
from vgmt_jax.models.noise import DropoutRates
from vgmt_jax.objectives.masked_lm import MaskedLMLoss
from vgmt_jax.objectives.masking import MaskingSettings
from vgmt_jax.objectives.subword_noise import SubwordSplitter
from vgmt_jax.objectives.translation import TranslationLoss
from vgmt_jax.tokenization.tokenizer import NUM_SPECIAL_TOKENS, PAD
from vgmt_jax.training.step import ComputeConfig, Update, create_train_state, train_step

DROPOUT = DropoutRates(0.1, 0.1, 0.1)
UNEVEN_SLOTS = [
    [0],
    [1],
    [2],
    [3],
    [4],
    [-1],
    [-1],
    [-1],
]  # the last of four devices has only padding


def make_sgd_step(objective, variables, dropout=DROPOUT, **compute_config):
    """Returns a step that subtracts the unscaled gradients, and its initial state."""
    updates = [Update(objective, optax.sgd(1.0), tuple(variables["params"]))]
    step = functools.partial(
        train_step, updates, dropout, ComputeConfig(**{"precision": "float32"} | compute_config)
    )
    return step, create_train_state(variables, updates, seed=1)


def make_vtlm_case():
    model, variables = tiny.build_tiny_model("masked_lm")
    objective = MaskedLMLoss(model, MaskingSettings(region_rate=0.9))
    return *make_sgd_step(objective, variables), tiny.make_batch(joined=True, slots=UNEVEN_SLOTS)


def make_mmt_case(**compute_config):
    model, variables = tiny.build_tiny_model("mmt")
    step, state = make_sgd_step(TranslationLoss(model, 0.1), variables, **compute_config)
    return step, state, tiny.make_batch(slots=UNEVEN_SLOTS)


def make_subword_noise_case():
    model, variables = tiny.build_tiny_model("mmt")
    split_table = np.random.default_rng(0).integers(
        NUM_SPECIAL_TOKENS, tiny.VOCABULARY, (tiny.VOCABULARY, 3, 2)
    )
    split_table[:NUM_SPECIAL_TOKENS] = PAD
    objective = TranslationLoss(model, 0.1, SubwordSplitter(split_table, 0.3, 512))
    return *make_sgd_step(objective, variables), tiny.make_batch(slots=UNEVEN_SLOTS)


@pytest.mark.parametrize("make_case", [make_vtlm_case, make_mmt_case, make_subword_noise_case])
def test_train_step_on_four_devices_equals_one_device_with_dropout(make_case):
    step, state, batch = make_case()
    tiny.assert_close(
        tiny.jit_on_devices(step, 4)(state, batch), tiny.jit_on_devices(step, 1)(state, batch)
    )


def test_train_step_is_unchanged_by_accumulation_and_rematerialization():
    plain_step, state, batch = make_mmt_case()
    low_memory_step, *_ = make_mmt_case(accumulate=4, rematerialize=True)
    expected = tiny.jit_on_devices(plain_step)(state, batch)
    tiny.assert_close(tiny.jit_on_devices(low_memory_step, 2)(state, batch), expected)
    assert "remat" in str(tiny.jit_on_devices(low_memory_step).trace(state, batch).jaxpr)


def test_train_step_in_bfloat16_keeps_float32_weights_and_approximates_the_update():
    def compute_update(precision):
        step, state, batch = make_mmt_case(precision=precision)
        next_state, metrics = tiny.jit_on_devices(step)(state, batch)
        assert {x.dtype.name for x in jax.tree.leaves(next_state.variables)} == {"float32"}
        assert metrics["translation_loss"].total.dtype == "float32"
        return ravel_pytree(next_state.variables)[0] - ravel_pytree(state.variables)[0]

    exact, rounded = compute_update("float32"), compute_update("bfloat16")
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.03


def test_train_step_minimizes_the_mean_loss_over_all_tokens():
    model, variables = tiny.build_tiny_model("nmt")
    batch, objective = tiny.make_batch(slots=UNEVEN_SLOTS), TranslationLoss(model)
    grad_fn = jax.jit(
        jax.grad(lambda v: objective(v, batch, None).metrics["translation_loss"].compute())
    )
    step, state = make_sgd_step(objective, variables, DropoutRates())
    next_state, _ = tiny.jit_on_devices(step, 4)(state, batch)
    tiny.assert_close(
        next_state.variables, jax.tree.map(np.subtract, variables, grad_fn(variables))
    )


def test_train_step_keeps_the_variables_on_a_batch_of_padding():
    step, state, _ = make_vtlm_case()
    next_state, _ = tiny.jit_on_devices(step)(state, tiny.make_batch(joined=True, slots=[[-1]] * 8))
    tiny.assert_close(next_state.variables, state.variables, tolerance=0)
