"""Auxiliary losses and logged values, which a model or any of its submodules may record.

    gate = nn.sigmoid(self.gate(text.vectors))  # [batch, length, width]
    add_loss(self, "sparsity", gate, source.segments > 0, self.options.sparsity_weight)
    log_value(self, "gate", gate, source.segments > 0)

Each is averaged over the unmasked elements of the global batch, however that is split into devices
and microbatches. Nothing is recorded in search or at initialization.
"""

import numbers

import flax.linen as nn
import jax
import jax.numpy as jnp
from clu.metrics import Average
from flax import struct, traverse_util

from vgmt_jax.errors import UserError

COLLECTION = "auxiliary"


@struct.dataclass
class AuxiliaryOutput:
    """The sum and the count of one metric."""

    average: Average
    name: str = struct.field(pytree_node=False)
    weight: float | None = struct.field(pytree_node=False)  # None for a value that is only logged


def add_loss(
    module: nn.Module, name: str, values: jax.Array, mask: jax.Array, weight: float = 1.0
) -> None:
    """Adds `weight` times the mean of `values` to the training loss.

    The unweighted mean is logged and validated as `<name>_loss`. Calls with one `name`, from
    several layers for example, give one mean over all of their elements.

    Args:
        module: The calling module, `self`.
        name: The name of the loss, without the suffix `_loss`.
        values: The loss of each element, [batch, ...].
        mask: False for padding. Its shape is that of `values`, or of their leading axes.
        weight: A Python number, the same in all calls with this `name`. With 0, the loss is only
            logged.
    """
    if not isinstance(weight, numbers.Real):
        raise UserError(f"add_loss {name!r}: weight must be a Python number, not {type(weight)}")
    _record_output(module, f"{name}_loss", values, mask, float(weight))


def log_value(module: nn.Module, name: str, values: jax.Array, mask: jax.Array) -> None:
    """Logs the mean of `values` under `name`, in training and in validation.

    Args:
        module: The calling module, `self`.
        name: The name of the metric. Calls with one name give one mean over all of their elements.
        values: [batch, ...]
        mask: False for padding. Its shape is that of `values`, or of their leading axes.
    """
    _record_output(module, name, values, mask, None)


def collect_auxiliary_outputs(bound_model: nn.Module) -> dict[str, AuxiliaryOutput]:
    """Returns what a model has recorded since it was bound with `COLLECTION` mutable, by name."""
    recorded = traverse_util.flatten_dict(bound_model.variables.get(COLLECTION, {}))
    merged: dict[str, AuxiliaryOutput] = {}
    for outputs in recorded.values():
        for output in outputs:
            previous = merged.get(output.name)
            merged[output.name] = output if previous is None else _merge_outputs(previous, output)
    return merged


def _record_output(
    module: nn.Module, name: str, values: jax.Array, mask: jax.Array, weight: float | None
) -> None:
    if module.is_initializing() or not module.is_mutable_collection(COLLECTION):
        return
    values_shape, mask_shape = jnp.shape(values), jnp.shape(mask)
    if not mask_shape or values_shape[: len(mask_shape)] != mask_shape:
        raise UserError(
            f"auxiliary output {name!r}: values must be [batch, ...] and mask must have their "
            f"leading axes, but values has shape {values_shape} and mask has shape {mask_shape}"
        )
    average = Average.from_model_output(values.astype(jnp.float32), mask)
    # One fixed variable name: `name` might also be that of a submodule, which Flax rejects.
    module.sow(COLLECTION, "auxiliary:outputs", AuxiliaryOutput(average, name, weight))


def _merge_outputs(first: AuxiliaryOutput, second: AuxiliaryOutput) -> AuxiliaryOutput:
    if first.weight != second.weight:
        raise UserError(
            f"auxiliary output {first.name!r} is recorded with weight={first.weight} and with "
            f"weight={second.weight}; use one weight, or two names"
        )
    return AuxiliaryOutput(first.average.merge(second.average), first.name, first.weight)
