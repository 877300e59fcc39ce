import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vgmt_jax.ops.top_k import ROW_COUNT, compute_beam_top_k

BATCH_SIZE, BEAM, MIN_TOKEN_ID = 3, 5, 14


@jax.jit
def compute_both(logits, prefix_log_probs):
    log_probs = jax.nn.log_softmax(logits) + prefix_log_probs[..., None]
    allowed_ids = range(MIN_TOKEN_ID, logits.shape[-1] - 2)
    allowed = jnp.where(np.isin(range(logits.shape[-1]), allowed_ids), log_probs, -np.inf)
    expected = jax.lax.top_k(allowed.reshape(BATCH_SIZE, -1), BEAM)
    actual = compute_beam_top_k(logits.transpose(2, 0, 1), prefix_log_probs, allowed_ids)
    return actual, expected, log_probs


@pytest.mark.parametrize("vocabulary_size", [20, 128, 700])
@given(seed=st.integers(0, 10_000), boost=st.sampled_from(["none", "one column", "excluded ids"]))
def test_compute_beam_top_k_equals_lax_top_k(vocabulary_size, seed, boost):
    rng = np.random.default_rng(seed)
    logits = rng.standard_normal((BATCH_SIZE, BEAM, vocabulary_size), np.float32)
    if boost == "one column":
        logits[..., 0 :: math.ceil(vocabulary_size / ROW_COUNT)] += 5
    if boost == "excluded ids":
        logits[..., :MIN_TOKEN_ID] += 5
    logits[..., -2:] = -30  # padding
    prefix_log_probs = rng.standard_normal((BATCH_SIZE, BEAM), np.float32)

    outputs = jax.device_get(compute_both(logits, prefix_log_probs))
    (top_k, offsets), (expected_log_probs, expected_indices), all_log_probs = outputs
    indices = top_k.beam_indices * vocabulary_size + top_k.token_ids
    np.testing.assert_array_equal(indices, expected_indices)
    np.testing.assert_allclose(top_k.log_probs, expected_log_probs, atol=1e-5)
    np.testing.assert_allclose(logits + offsets[..., None], all_log_probs, atol=1e-5)
