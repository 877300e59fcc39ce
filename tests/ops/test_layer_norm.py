import flax.linen as nn
import jax
import numpy as np

from tests import tiny
from vgmt_jax.ops.layer_norm import LayerNorm


def test_layer_norm_values_and_gradients_equal_flax():
    rng = np.random.default_rng(0)
    x, cotangent = rng.standard_normal((2, 2, 3, 8), np.float32)
    scale, bias = rng.standard_normal((2, 8), np.float32)

    @jax.jit(static_argnums=0)
    def compute_vjp(module):
        output, vjp = jax.vjp(module.apply, {"params": {"scale": scale, "bias": bias}}, x)
        return output, vjp(cotangent)

    tiny.assert_close(compute_vjp(LayerNorm()), compute_vjp(nn.LayerNorm()))
