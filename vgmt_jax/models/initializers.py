"""Initializes weights with the values of `jax.random`, while compiling as little as possible."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import DTypeLike

type Initializer = Callable[..., jax.Array]

# Compiling a sampler for one more shape takes longer than drawing this many values.
_SAMPLE_SIZES = (2**16, 2**20)


def make_uniform_initializer(bound: float) -> Initializer:
    """Returns an initializer that is uniform between `-bound` and `bound`."""
    return _share_shapes(lambda key, size: jax.random.uniform(key, size, float, -bound, bound))


def make_normal_initializer(std: float) -> Initializer:
    """Returns an initializer that is normal, with mean 0 and standard deviation `std`."""
    return _share_shapes(lambda key, size: std * jax.random.normal(key, size))


def run_initializers[T](init: Callable[[jax.Array, Any], T], key: jax.Array, inputs: Any) -> T:
    """Returns `init(key, inputs)`, without the forward pass that does not affect its result.

    Flax's `lazy_init` would compile and run each operation of that pass, and `jax.jit` would
    compile a sampler for each weight.

    Args:
        init: A module's `init`.
        key: The random key.
        inputs: A pytree of `jax.ShapeDtypeStruct`, which stand for zeros.
    """

    def init_on_zeros(key: jax.Array) -> T:
        return init(key, jax.tree.map(jnp.zeros_like, inputs))

    traced, shapes = jax.make_jaxpr(init_on_zeros, return_shape=True)(key)
    jaxpr, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    leaves = jaxpr_as_fun(ClosedJaxpr(jaxpr, traced.consts))(key)
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _share_shapes(sample: Callable[[jax.Array, tuple[int]], jax.Array]) -> Initializer:
    def initialize(
        key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32
    ) -> jax.Array:
        size = math.prod(shape)
        sample_size = next((limit for limit in _SAMPLE_SIZES if limit >= size), size)
        return sample(key, (sample_size,))[:size].reshape(shape).astype(dtype)

    return initialize
