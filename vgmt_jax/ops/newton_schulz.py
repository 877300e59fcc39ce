"""Muon's Newton-Schulz orthogonalization (Jordan et al. 2024), in a few batched matmuls."""

import jax
import jax.numpy as jnp

from vgmt_jax.ops.matmul import get_activation_dtype

_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315  # the coefficients of one iteration
_NUM_ITERATIONS = 5
# The number of zeros with which a stack may be padded to join a larger one.
_MAX_CPU_PADDING, _MAX_ACCELERATOR_PADDING = 2**16, 2**19


def orthogonalize(stacks: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Moves the singular values of each matrix close to 1, as `optax.contrib.muon` does.

    Transposing and padding with zeros commute with this, so stacks of different shapes are iterated
    together.

    Args:
        stacks: Each is [num_matrices, rows, columns], with Frobenius norms of at most 1.
    """
    is_tall = {name: stack.shape[1] > stack.shape[2] for name, stack in stacks.items()}
    wide = {name: stack.mT if is_tall[name] else stack for name, stack in stacks.items()}
    results = {}
    for names in _group_stacks(wide):
        _, rows, columns = wide[names[0]].shape
        padded = [
            jnp.pad(x, ((0, 0), (0, rows - x.shape[1]), (0, columns - x.shape[2])))
            for x in (wide[name] for name in names)
        ]
        remaining = _iterate(jnp.concatenate(padded))
        for name in names:
            count, rows, columns = wide[name].shape
            result, remaining = remaining[:count, :rows, :columns], remaining[count:]
            results[name] = result.mT if is_tall[name] else result
    return results


def _group_stacks(stacks: dict[str, jax.Array]) -> list[list[str]]:
    """Returns groups of names. The matrices of a group fit into those of its first stack."""
    is_cpu = jax.default_backend() == "cpu"
    max_padding = _MAX_CPU_PADDING if is_cpu else _MAX_ACCELERATOR_PADDING

    def can_join(name: str, group: list[str]) -> bool:
        (count, rows, columns), (_, max_rows, max_columns) = (
            stacks[name].shape,
            stacks[group[0]].shape,
        )
        padding = count * (max_rows * max_columns - rows * columns)
        return rows <= max_rows and columns <= max_columns and padding <= max_padding

    groups: list[list[str]] = []
    for name in sorted(stacks, key=lambda name: stacks[name].shape[1:], reverse=True):
        group = next((group for group in reversed(groups) if can_join(name, group)), None)
        if group is None:
            groups.append([name])
        else:
            group.append(name)
    return groups


def _iterate(stack: jax.Array) -> jax.Array:
    """An accelerator iterates in bfloat16, as Muon's authors do, unless precision is "highest"."""
    is_exact = jax.config.jax_default_matmul_precision == "highest"
    x = stack.astype(jnp.float32 if is_exact else get_activation_dtype(jnp.bfloat16))
    # The iterate is `scale * x`. Each line then has the form of one GEMM: `c + alpha * a @ b`.
    scale = 1.0
    for _ in range(_NUM_ITERATIONS):
        gram = (_CUBIC / _LINEAR * scale**2) * (x @ x.mT)
        polynomial = gram + (_QUINTIC * _LINEAR / _CUBIC**2) * (gram @ gram)
        x += polynomial @ x
        scale *= _LINEAR
    return scale * x.astype(stack.dtype)
