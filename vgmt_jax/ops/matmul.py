"""Mixed-precision matmul: inputs are cast to the weights' dtype, and sums are in float32."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Precision = Literal["float32", "bfloat16"]  # not a `type` statement, so that `get_args` works
# The output layer casts its tied embedding to the dtype of its bias, `word_bias`.
_CAST_PARAM_NAMES = ("kernel", "word_bias")


def cast_params(variables: dict[str, Any], dtype: DTypeLike) -> dict[str, Any]:
    """Returns `variables` with the weights that set a matmul's precision cast to `dtype`."""

    def cast_param(path: jax.tree_util.KeyPath, param: jax.Array) -> jax.Array:
        return param.astype(dtype) if path[-1].key in _CAST_PARAM_NAMES else param

    return variables | {"params": jax.tree.map_with_path(cast_param, variables["params"])}


def get_activation_dtype(weight_dtype: DTypeLike) -> jnp.dtype:
    """Returns the dtype in which the results of matmuls with such weights are stored.

    An accelerator is bound by memory traffic. A CPU has only float32 for elementwise operations.
    """
    return jnp.dtype(jnp.float32 if jax.default_backend() == "cpu" else weight_dtype)


def linear(
    x: jax.Array, matrix: jax.Array, bias: jax.Array | None = None, dtype: DTypeLike | None = None
) -> jax.Array:
    """Returns `x @ matrix + bias`. The leading axes are flattened into one large matmul.

    Args:
        x: [..., inputs]
        matrix: [inputs, outputs]
        bias: [outputs]
        dtype: That of the result. Defaults to `get_activation_dtype`.
    """
    flat = matmul(x.reshape(-1, x.shape[-1]), matrix, dtype)
    if bias is not None:
        flat = _add_bias(flat, bias.astype(jnp.float32))
    return flat.reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _add_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    """Adds in the dtype of `x`, which a GPU does in the matmul. The gradient is a float32 sum."""
    return x + bias.astype(x.dtype)


_add_bias.defvjp(
    lambda x, bias: (_add_bias(x, bias), None),
    lambda _, cotangent: (cotangent, cotangent.sum(axis=0, dtype=jnp.float32)),
)


def matmul(a: jax.Array, b: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """Returns `a @ b`.

    Args:
        a: [..., m, k]. It is cast to the dtype of `b`.
        b: [..., k, n], with the same leading axes as `a`.
        dtype: That of the result, which is always float32 on a CPU. Defaults to that of `b`.
    """
    if jax.default_backend() == "cpu" and b.dtype != jnp.float32:
        return _matmul_on_cpu(a.astype(jnp.float32), b)
    return jnp.matmul(a.astype(b.dtype), b, preferred_element_type=dtype)


@jax.custom_vjp
def _matmul_on_cpu(a: jax.Array, b: jax.Array) -> jax.Array:
    """For bfloat16, whose gradient must arrange the operands as XLA's CPU kernels need them."""
    return _multiply(a.astype(b.dtype), b)


def transpose(x: jax.Array) -> jax.Array:
    """Returns `x.mT`. On a CPU it copies a matrix, since XLA's fast kernels need row-major input.

    Attention's batches of small matrices are not copied: that costs more than it gains.
    """
    if x.ndim > 2:
        return x.mT
    return prevent_fusion(x.mT.ravel()).reshape(x.mT.shape)


def _multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    return prevent_fusion(jnp.matmul(a, b, preferred_element_type=jnp.float32))


def prevent_fusion(x: jax.Array) -> jax.Array:
    """On a CPU, keeps XLA from fusing across `x`: it has no transposing bfloat16 matmul."""
    return jax.lax.optimization_barrier(x) if jax.default_backend() == "cpu" else x


def _compute_forward(a: jax.Array, b: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    a = a.astype(b.dtype)
    return _multiply(a, b), (a, b)


def _compute_backward(
    residuals: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    a, b = residuals
    cotangent = cotangent.astype(b.dtype)
    if a.size <= cotangent.size:  # only the smaller operand is copied
        b_grad = _multiply(transpose(a), cotangent)
    else:
        b_grad = transpose(_multiply(transpose(cotangent), a))
    return _multiply(cotangent, transpose(b)), b_grad.astype(b.dtype)


_matmul_on_cpu.defvjp(_compute_forward, _compute_backward)
