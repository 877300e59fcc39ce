import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tests import tiny
from vgmt_jax.ops.attention import attention


def make_inputs():
    """Returns queries, keys and values [batch, length, heads, head_width], and a mask."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((2, length, 3, 4), np.float32) for length in (5, 7, 7)]
    mask = rng.random((2, 5, 7)) < 0.5
    mask[..., 0] = True
    return *arrays, mask


def attend(queries, keys, values, mask, apply_dropout=None):
    queries, keys, values = (x.swapaxes(1, 2) for x in (queries, keys, values))
    output, weights = attention(queries, keys.mT, values, mask, apply_dropout)
    return output.swapaxes(1, 2), weights


def attend_with_flax(queries, keys, values, mask):
    return (
        nn.dot_product_attention(queries, keys, values, mask=mask[:, None]),
        nn.dot_product_attention_weights(queries, keys, mask=mask[:, None]),
    )


def test_attention_values_and_gradients_equal_flax():
    *arrays, mask = make_inputs()

    @jax.jit(static_argnums=0)
    def compute_vjp(function):
        outputs, vjp = jax.vjp(lambda *arrays: function(*arrays, mask), *arrays)
        return outputs, vjp(jax.tree.map(jnp.cos, outputs))

    tiny.assert_close(compute_vjp(attend), compute_vjp(attend_with_flax))


def test_attention_dropout_scales_normalized_weights():
    queries, keys, values, mask = make_inputs()
    scales = 2.0 * (np.random.default_rng(1).random((2, 3, 5, 7)) < 0.5)
    output, weights = jax.jit(lambda: attend(queries, keys, values, mask, lambda x: x * scales))()
    tiny.assert_close(weights.sum(axis=-1), 1)
    tiny.assert_close(output, np.einsum("bhqk,bkhd->bqhd", weights * scales, values))


def test_attention_is_finite_for_fully_masked_query():
    *arrays, mask = make_inputs()
    output, _ = jax.jit(attend)(*arrays, np.zeros_like(mask))
    assert np.isfinite(output).all()
