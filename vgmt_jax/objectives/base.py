"""An objective is a pure function from variables, a batch and an RNG to loss sums and counts."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from clu.metrics import Average

from vgmt_jax.data.records import BATCH_AXIS, Batch
from vgmt_jax.errors import UserError
from vgmt_jax.models import auxiliary
from vgmt_jax.models.base import Model, Variables
from vgmt_jax.models.noise import TrainingRng

_BATCH_STATS = "batch_stats"  # the collection that a forward pass updates


class LossOutput(NamedTuple):
    """Sums and counts over one device's examples. The step divides by the global counts.

    Attributes:
        metrics: The losses and any other values to log, each from `masked_average`.
        weights: The weight of each metric that is minimized.
        state: New values for collections other than `params`.
    """

    metrics: dict[str, Average]
    weights: dict[str, float]
    state: Variables | None = None


# With `rng=None` an objective computes validation metrics: no dropout, and no new state.
type Objective = Callable[[Variables, Batch, TrainingRng | None], LossOutput]


@runtime_checkable
class SharedForwardObjective(Protocol):
    """An objective that starts with a forward pass that the step's other objectives also need.

    If all of a step's objectives are of this type, the step runs the last one's forward pass once
    and gives its result to each. Only the last update may train the parameters that it reads.
    """

    def run_forward(self, variables: Variables, batch: Batch, rng: TrainingRng | None) -> Any:
        """Returns a pytree of arrays."""

    def __call__(
        self, variables: Variables, batch: Batch, rng: TrainingRng | None, forward: Any = None
    ) -> LossOutput:
        """Computes the losses from `forward`, or else from its own `run_forward`."""


def bind_model[M: Model](model: M, variables: Variables) -> M:
    """Binds `variables` to `model`, so that its methods and submodules can be called.

    The bound model accumulates batch statistics and auxiliary outputs; `variables` is not modified.
    """
    return model.bind(variables, mutable=[_BATCH_STATS, auxiliary.COLLECTION])


def get_mutable_collections(bound_model: Model) -> Variables:
    """Returns all that a model from `bind_model` has accumulated, to bind it again elsewhere."""
    variables = bound_model.variables
    names = (_BATCH_STATS, auxiliary.COLLECTION)
    return {name: dict(variables[name]) for name in names if name in variables}


def get_mutable_state(bound_model: Model) -> Variables:
    """Returns the batch statistics of a model from `bind_model`, for `LossOutput.state`."""
    if _BATCH_STATS not in bound_model.variables:
        return {}
    return {_BATCH_STATS: dict(bound_model.variables[_BATCH_STATS])}


def add_auxiliary_outputs(output: LossOutput, bound_model: Model) -> LossOutput:
    """Returns `output` with what a model from `bind_model` gave to `add_loss` and `log_value`."""
    metrics, weights = dict(output.metrics), dict(output.weights)
    for name, recorded in auxiliary.collect_auxiliary_outputs(bound_model).items():
        if name in metrics:
            raise UserError(
                f"auxiliary output {name!r} of {type(bound_model).__name__} has the name of one of "
                f"the objective's metrics ({', '.join(output.metrics)}); rename it"
            )
        metrics[name] = recorded.average
        if recorded.weight is not None:
            weights[name] = recorded.weight
    return LossOutput(metrics, weights, output.state)


def masked_average(values: jax.Array, mask: jax.Array) -> Average:
    """Returns the float32 sum and the count of `values` [batch, ...] where `mask` is true."""
    return Average.from_model_output(values.astype(jnp.float32), mask)


def get_global_batch_indices(batch_size: int) -> jax.Array:
    """Returns the index in the global batch of each of this device's `batch_size` sequences."""
    return jax.lax.axis_index(BATCH_AXIS) * batch_size + jnp.arange(batch_size)


def all_gather_batch(x: jax.Array) -> jax.Array:
    """Concatenates `x` [batch, ...] over all devices, to [global_batch, ...]."""
    return jax.lax.all_gather(x, BATCH_AXIS, tiled=True)
