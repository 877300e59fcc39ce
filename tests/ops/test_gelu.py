import functools

import jax
import numpy as np

from tests import tiny
from vgmt_jax.ops.gelu import gelu


def test_gelu_values_and_gradients_equal_jax():
    x = np.linspace(-8, 8, 101, dtype=np.float32)
    actual, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(function)))(x)
        for function in (gelu, functools.partial(jax.nn.gelu, approximate=False))
    )
    tiny.assert_close(actual, expected)
