"""Pairs an objective with the optimizers that minimize it."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from vgmt_jax.objectives.base import Objective
from vgmt_jax.training.optimizers import OptimizerSettings, make_optimizer, make_schedule
from vgmt_jax.training.step import ParamGroup, Update


class UpdateSpec(NamedTuple):
    """An objective, and an optimizer for each group of submodules that it trains.

    Attributes:
        objective: The function that computes the losses.
        optimizers: Settings by tuple of top-level submodule names. Other submodules are frozen.
    """

    objective: Objective
    optimizers: Mapping[tuple[str, ...], OptimizerSettings]


def build_update(spec: UpdateSpec, num_steps: int, steps_per_epoch: int) -> Update:
    """Builds the optimizer of `spec`.

    Args:
        spec: The objective, and the optimizer settings of each group of submodules.
        num_steps: The length of the learning-rate schedules.
        steps_per_epoch: Converts `halving_epochs` to steps.

    Returns:
        The update. A group's Optax label, a checkpoint path, is its first submodule's name.
    """
    optimizers, groups = {}, []
    labels: dict[str, str] = {}
    for submodules, settings in spec.optimizers.items():
        label = submodules[0]
        optimizers[label] = make_optimizer(settings, num_steps, steps_per_epoch)
        labels |= dict.fromkeys(submodules, label)
        schedule = make_schedule(settings, num_steps, steps_per_epoch)
        get_learning_rates = functools.partial(_get_learning_rates, label, settings, schedule)
        groups.append(ParamGroup(submodules, get_learning_rates))
    return Update(spec.objective, optax.partition(optimizers, labels), tuple(labels), tuple(groups))


def _get_learning_rates(
    label: str, settings: OptimizerSettings, schedule: optax.Schedule, state: optax.PartitionState
) -> dict[str, jax.Array]:
    # The schedule's count lags the training step if some batches skip this update.
    count = optax.tree.get(state.inner_states[label], "ScaleByScheduleState").count
    multiplier = jnp.asarray(schedule(count))
    learning_rates = {"learning_rate": settings.learning_rate * multiplier}
    if settings.muon_rate:
        learning_rates["muon_learning_rate"] = settings.muon_rate * multiplier
    return learning_rates
