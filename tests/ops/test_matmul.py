import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from vgmt_jax.ops.matmul import matmul

SIZES = st.sampled_from([1, 3, 16, 40])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@settings(max_examples=20)
@given(st.sampled_from([(), (1,), (2, 3)]), SIZES, SIZES, SIZES)
def test_matmul_values_and_gradients_equal_numpy(dtype, batch_shape, m, k, n):
    """The inputs are small integers, which neither dtype rounds."""
    rng = np.random.default_rng(0)
    a, b, cotangent = (
        rng.integers(-2, 3, (*batch_shape, *shape)).astype(np.float32)
        for shape in ((m, k), (k, n), (m, n))
    )

    @jax.jit
    def compute_vjp(a, b, cotangent):
        result, vjp = jax.vjp(lambda a, b: matmul(a, b.astype(dtype)), a, b)
        return result, *vjp(cotangent)

    tiny.assert_close(
        compute_vjp(a, b, cotangent), (a @ b, cotangent @ b.mT, a.mT @ cotangent), tolerance=0
    )
