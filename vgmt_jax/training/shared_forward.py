"""Runs the forward pass that a step's objectives have in common once, as ImagiT's two do."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from vgmt_jax.data.records import Batch
from vgmt_jax.models.base import Variables
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.objectives.base import LossOutput, Objective, SharedForwardObjective


def share_forward_pass(
    objectives: Sequence[Objective], variables: Variables, batch: Batch, rng: TrainingRng
) -> Sequence[Objective]:
    """Returns objectives with the same values and gradients, which do not repeat a forward pass.

    Args:
        objectives: They are returned unchanged unless all are `SharedForwardObjective`s.
        variables: The variables at the start of the step, cast as the objectives receive them.
        batch: The only batch for which the returned objectives are valid.
        rng: Likewise.
    """
    shared = [item for item in objectives if isinstance(item, SharedForwardObjective)]
    if len(shared) < 2 or len(shared) < len(objectives):
        return objectives
    *earlier, last = shared
    forward, compute_vjp = jax.vjp(
        lambda params: last.run_forward(variables | {"params": params}, batch, rng),
        variables["params"],
    )

    @jax.custom_vjp
    def replay_forward(params: Variables) -> Any:
        return forward

    replay_forward.defvjp(lambda _: (forward, compute_vjp), lambda vjp, cotangent: vjp(cotangent))

    def compute_last_losses(
        variables: Variables, batch: Batch, rng: TrainingRng | None
    ) -> LossOutput:
        return last(variables, batch, rng, replay_forward(variables["params"]))

    return [*(functools.partial(item, forward=forward) for item in earlier), compute_last_losses]
