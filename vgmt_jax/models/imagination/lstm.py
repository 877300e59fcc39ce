"""An LSTM with the weights of Flax's `OptimizedLSTMCell`, and one matmul inside its loop."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.recurrent import DenseParams

from vgmt_jax.ops.matmul import linear

_GATES = "ifgo"  # input, forget, candidate and output


class LSTM(nn.Module):
    """One LSTM layer. It projects the inputs of all positions before the recurrence."""

    @nn.compact
    def __call__(self, inputs: jax.Array, cell: jax.Array, hidden: jax.Array) -> jax.Array:
        """Maps `inputs` [batch, length, any width] to hidden states [batch, length, width].

        The initial `cell` and `hidden` states are [batch, width].
        """
        width, orthogonal = hidden.shape[-1], nn.initializers.orthogonal()
        input_kernels, hidden_kernels, biases = [], [], []
        for gate in _GATES:
            input_kernels.append(DenseParams(width, use_bias=False, name=f"i{gate}")(inputs)[0])
            kernel, bias = DenseParams(width, kernel_init=orthogonal, name=f"h{gate}")(hidden)
            hidden_kernels.append(kernel)
            assert bias is not None
            biases.append(bias)
        projected = linear(inputs.swapaxes(0, 1), jnp.hstack(input_kernels), jnp.hstack(biases))
        hidden_kernel, dtype = jnp.hstack(hidden_kernels), projected.dtype

        def run_step(
            carry: tuple[jax.Array, jax.Array], projected: jax.Array
        ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
            cell, hidden = carry
            gates = projected + linear(hidden, hidden_kernel)
            cell, hidden = _update_cell(gates, cell)
            return (cell, hidden), hidden

        initial_carry = cell.astype(jnp.float32), hidden.astype(dtype)
        return jax.lax.scan(run_step, initial_carry, projected)[1].swapaxes(0, 1)


@jax.checkpoint  # the loop then stores two arrays for the backward pass, and not ten
def _update_cell(gates: jax.Array, cell: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the next cell and hidden states, given the gates' logits [batch, 4 * width]."""
    input_gate, forget_gate, candidate, output_gate = jnp.split(gates.astype(jnp.float32), 4, -1)
    cell = nn.sigmoid(forget_gate) * cell + nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return cell, (nn.sigmoid(output_gate) * jnp.tanh(cell)).astype(gates.dtype)
