import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from tests import tiny
from vgmt_jax.models import initializers


@pytest.mark.parametrize("shape", [(3,), (7, 5), (300, 300)])
def test_initializers_equal_jax_random(shape):
    key = jax.random.key(1)
    uniform = jax.random.uniform(key, shape, minval=-0.5, maxval=0.5)
    tiny.assert_close(initializers.make_uniform_initializer(0.5)(key, shape), uniform, 1e-7)
    normal = nn.initializers.normal(0.1)(key, shape)
    tiny.assert_close(initializers.make_normal_initializer(0.1)(key, shape), normal, 1e-6)


def test_run_initializers_equals_init_on_zeros():
    module, key = (
        nn.Sequential([nn.Dense(3), nn.BatchNorm(use_running_average=True)]),
        jax.random.key(2),
    )
    actual = initializers.run_initializers(
        module.init, key, jax.ShapeDtypeStruct((2, 4), "float32")
    )
    tiny.assert_close(actual, module.init(key, jnp.zeros((2, 4))), 1e-6)
