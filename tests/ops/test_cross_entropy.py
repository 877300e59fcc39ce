import jax
import numpy as np
import optax
import pytest

from tests import tiny
from vgmt_jax.ops.cross_entropy import cross_entropy


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_values_and_gradients_equal_optax(smoothing):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(2, 3, 9)), rng.integers(9, size=(2, 3))
    targets = optax.smooth_labels(np.eye(9)[labels], smoothing)
    cotangent = rng.standard_normal((2, 3), np.float32)
    expected, expected_vjp = jax.vjp(lambda x: optax.softmax_cross_entropy(x, targets), logits)
    actual, actual_vjp = jax.vjp(lambda x: cross_entropy(x, labels, smoothing), logits)
    tiny.assert_close((actual, actual_vjp(cotangent)), (expected, expected_vjp(cotangent)))
