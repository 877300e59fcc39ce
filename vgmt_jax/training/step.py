"""The per-device training and validation steps. Gradients and counts are summed over devices."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average

from vgmt_jax.data.records import BATCH_AXIS, Batch
from vgmt_jax.models.base import Variables
from vgmt_jax.models.noise import DropoutRates, TrainingRng
from vgmt_jax.objectives.base import LossOutput, Objective, get_global_batch_indices
from vgmt_jax.ops.matmul import Precision, cast_params
from vgmt_jax.runtime import has_fast_bfloat16
from vgmt_jax.settings import Positive, Settings
from vgmt_jax.training.data_parallel import Mapper
from vgmt_jax.training.param_layout import ParamLayout
from vgmt_jax.training.shared_forward import share_forward_pass

type Metrics = dict[str, Average]
type _Microbatch = tuple[Batch, TrainingRng]

# The names of the metrics that do not come from an objective.
OPTIMIZER_PREFIX = "optimizer/"
NUM_TOKENS = "throughput/num_tokens"
_SPLIT_LAYOUT = ParamLayout({}, {})


class ParamGroup(NamedTuple):
    """Submodules that have one optimizer, whose learning rates and gradient norm are logged.

    Attributes:
        submodules: The names of the top-level submodules.
        get_learning_rates: Maps the update's optimizer state to the next learning rates, by name.
    """

    submodules: tuple[str, ...]
    get_learning_rates: Callable[[optax.OptState], dict[str, jax.Array]]


@dataclasses.dataclass(frozen=True)
class Update:
    """An objective, and the optimizer that minimizes it over some of the model's submodules."""

    objective: Objective
    optimizer: optax.GradientTransformation
    submodules: tuple[str, ...]
    groups: tuple[ParamGroup, ...] = ()

    def select_params(self, variables: Variables) -> Variables:
        """Returns the parameters that this update trains, by submodule name."""
        return {name: variables["params"][name] for name in self.submodules}


class ComputeConfig(Settings, frozen=True):
    """How a step is computed."""

    precision: Literal["auto", Precision] = "auto"  # "auto" is bfloat16 where that is faster
    accumulate: Positive = 1  # the number of microbatches per device and step
    rematerialize: bool = False  # recomputes layers in the backward pass, to save memory
    mapper: Mapper = "shard_map"

    @property
    def resolved_precision(self) -> Precision:
        if self.precision == "auto":
            return "bfloat16" if has_fast_bfloat16() else "float32"
        return self.precision

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(self.resolved_precision)

    @property
    def matmul_precision(self) -> str:
        """By default, an accelerator also rounds the inputs of float32 matmuls."""
        return "highest" if self.resolved_precision == "float32" else "default"


class TrainState(NamedTuple):
    """The replicated state of training. The field names are checkpoint paths."""

    step: jax.Array
    seed: jax.Array
    variables: Variables
    optimizer_states: tuple[optax.OptState, ...]  # one per update


def create_train_state(variables: Variables, updates: Sequence[Update], seed: int) -> TrainState:
    """Returns the state at step 0."""
    optimizer_states = tuple(
        update.optimizer.init(update.select_params(variables)) for update in updates
    )
    return TrainState(jnp.int32(0), jnp.uint32(seed), variables, optimizer_states)


def build_param_layout(variables: Variables, updates: Sequence[Update]) -> ParamLayout:
    """Returns the layout that merges only parameters that the same optimizers train."""
    submodule_sets = [update.submodules for update in updates]
    submodule_sets += [group.submodules for update in updates for group in update.groups]
    partitions = {
        name: tuple(name in submodules for submodules in submodule_sets)
        for name in variables["params"]
    }
    return ParamLayout(variables["params"], partitions)


def compute_gradients(
    update: Update,
    variables: Variables,
    batch: Batch,
    rng: TrainingRng,
    compute_config: ComputeConfig,
) -> tuple[Variables, Metrics, Variables]:
    """Differentiates the update's objective over the global batch. Runs under `BATCH_AXIS`.

    Args:
        update: The objective, and the submodules with respect to which it is differentiated.
        variables: All of the model's variables.
        batch: This device's shard, whose leading axis divides by `compute_config.accumulate`.
        rng: One key per sequence of `batch`.
        compute_config: The precision and the number of microbatches.

    Returns:
        `(grads, metrics, model_state)`. The first two are summed over all devices. `model_state`
        has the updated collections other than `params`, such as batch statistics.
    """
    params = update.select_params(variables)

    def apply_objective(
        params: Variables, model_state: Variables, microbatch: _Microbatch
    ) -> LossOutput:
        cast_variables = cast_params(_replace_params(variables, params), compute_config.dtype)
        return update.objective(cast_variables | model_state, *microbatch)

    def compute_loss(
        params: Variables, model_state: Variables, microbatch: _Microbatch, totals: Metrics | None
    ) -> tuple[jax.Array, tuple[Metrics, Variables]]:
        output = apply_objective(params, model_state, microbatch)
        metrics, loss_weights, new_model_state = output
        loss = _normalize_loss(metrics, loss_weights, totals)
        return loss, (metrics, model_state | (new_model_state or {}))

    grad_fn = jax.grad(compute_loss, has_aux=True)
    model_state = {name: collection for name, collection in variables.items() if name != "params"}
    if compute_config.accumulate == 1:
        grads, (metrics, model_state) = grad_fn(params, model_state, (batch, rng), None)
        return _sum_over_devices(grads), jax.lax.psum(metrics, BATCH_AXIS), model_state

    microbatches = jax.tree.map(
        lambda array: array.reshape(compute_config.accumulate, -1, *array.shape[1:]), (batch, rng)
    )
    # Only the counts of this pass are used. They do not depend on the model, so XLA drops the rest.
    totals = _sum_microbatch_metrics(
        jax.lax.map(
            lambda inputs: apply_objective(params, model_state, inputs).metrics, microbatches
        )
    )

    def accumulate_gradients(
        carry: tuple[Variables, Variables], microbatch: _Microbatch
    ) -> tuple[tuple[Variables, Variables], Metrics]:
        grad_sums, model_state = carry
        grads, (metrics, model_state) = grad_fn(params, model_state, microbatch, totals)
        return (optax.tree.add(grad_sums, grads), model_state), metrics

    initial_carry = (optax.tree.zeros_like(params), model_state)
    (grads, model_state), metrics = jax.lax.scan(accumulate_gradients, initial_carry, microbatches)
    return _sum_over_devices(grads), _sum_microbatch_metrics(metrics), model_state


def train_step(
    updates: Sequence[Update],
    dropout: DropoutRates,
    compute_config: ComputeConfig,
    state: TrainState,
    batch: Batch,
    layout: ParamLayout = _SPLIT_LAYOUT,
) -> tuple[TrainState, Metrics]:
    """Applies the updates in order, each to the result of the previous. Runs under `BATCH_AXIS`.

    Args:
        updates: The objectives and their optimizers.
        dropout: The dropout probabilities.
        compute_config: The precision, number of microbatches and rematerialization.
        state: The replicated state.
        batch: This device's shard of the batch.
        layout: How `state` is merged. By default it is not.

    Returns:
        The next state, and the metrics of the global batch: the objectives', and the learning rates
        and gradient norm of each optimizer group, whose names start with `OPTIMIZER_PREFIX`.
    """
    batch_indices = get_global_batch_indices(len(batch.source.tokens))
    keys = TrainingRng.for_examples(state.seed, state.step, batch_indices).keys
    rng = TrainingRng(keys, dropout, compute_config.rematerialize)
    with jax.default_matmul_precision(compute_config.matmul_precision):
        if compute_config.accumulate == 1:
            variables = cast_params(layout.split(state.variables), compute_config.dtype)
            objectives = [update.objective for update in updates]
            shared = share_forward_pass(objectives, variables, batch, rng)
            updates = [
                dataclasses.replace(update, objective=objective)
                for update, objective in zip(updates, shared, strict=True)
            ]
        return _apply_updates(updates, compute_config, state, batch, rng, layout)


def _apply_updates(
    updates: Sequence[Update],
    compute_config: ComputeConfig,
    state: TrainState,
    batch: Batch,
    rng: TrainingRng,
    layout: ParamLayout,
) -> tuple[TrainState, Metrics]:
    variables = state.variables
    optimizer_states = list(state.optimizer_states)
    metrics: Metrics = {}
    group_suffixes = _get_group_suffixes(updates)
    for index, update in enumerate(updates):
        params = update.select_params(variables)
        grads, objective_metrics, model_state = compute_gradients(
            update, layout.split(variables), batch, rng, compute_config
        )
        if not objective_metrics:  # the objective does not apply, so even momentum must not move
            continue
        grads = layout.merge(grads)
        metrics |= objective_metrics
        for group, suffix in zip(update.groups, group_suffixes[index], strict=True):
            metrics |= _compute_optimizer_metrics(group, suffix, grads, optimizer_states[index])
        param_updates, optimizer_states[index] = update.optimizer.update(
            grads, optimizer_states[index], params
        )
        params = optax.apply_updates(params, param_updates)
        variables = _replace_params(variables, params) | model_state
    return TrainState(state.step + 1, state.seed, variables, tuple(optimizer_states)), metrics


def validation_step(
    objective: Objective, compute_config: ComputeConfig, variables: Variables, batch: Batch
) -> Metrics:
    """Returns the metrics of the global batch, without dropout. Runs under `BATCH_AXIS`."""
    with jax.default_matmul_precision(compute_config.matmul_precision):
        output = objective(cast_params(variables, compute_config.dtype), batch, None)
        return jax.lax.psum(output.metrics, BATCH_AXIS)


def count_tokens(batch: Batch) -> Metrics:
    """Counts the global batch's source and target tokens, without padding, under `BATCH_AXIS`."""
    sides = [side for side in (batch.source, batch.target) if side is not None]
    num_tokens = sum(jnp.count_nonzero(side.segments) for side in sides)
    return {NUM_TOKENS: Average(jax.lax.psum(num_tokens, BATCH_AXIS), jnp.int32(1))}


def _normalize_loss(
    metrics: Metrics, loss_weights: dict[str, float], totals: Metrics | None
) -> jax.Array:
    """Returns this microbatch's term of the global loss: its sums over the global counts."""
    if not totals:
        totals = jax.lax.psum(jax.lax.stop_gradient(metrics), BATCH_AXIS)
    loss = sum(
        weight * metrics[name].total / jnp.maximum(totals[name].count, 1)
        for name, weight in loss_weights.items()
        if weight
    )
    return jnp.float32(loss)


def _get_group_suffixes(updates: Sequence[Update]) -> list[list[str]]:
    """Returns the suffix of the metric names of each update's groups: none if there is one group.

    A group of one submodule is named after it, and a larger one `model`. Repeats are numbered.
    """
    is_single_group = sum(len(update.groups) for update in updates) == 1
    name_counts: dict[str, int] = {}

    def get_suffix(group: ParamGroup) -> str:
        if is_single_group:
            return ""
        name = group.submodules[0] if len(group.submodules) == 1 else "model"
        name_counts[name] = name_counts.get(name, 0) + 1
        return f"/{name}" if name_counts[name] == 1 else f"/{name}.{name_counts[name]}"

    return [[get_suffix(group) for group in update.groups] for update in updates]


def _compute_optimizer_metrics(
    group: ParamGroup, suffix: str, grads: Variables, optimizer_state: optax.OptState
) -> Metrics:
    """Returns the group's learning rates, and the L2 norm of its gradients before clipping."""
    grad_norm = optax.tree.norm([grads[name] for name in group.submodules])
    values = group.get_learning_rates(optimizer_state) | {"grad_norm": grad_norm}
    return {
        f"{OPTIMIZER_PREFIX}{name}{suffix}": Average(value, jnp.int32(1))
        for name, value in values.items()
    }


def _sum_over_devices(grads: Variables) -> Variables:
    """On one CPU device, `psum` would copy all gradients."""
    return jax.lax.psum(grads, BATCH_AXIS) if jax.lax.axis_size(BATCH_AXIS) > 1 else grads


def _sum_microbatch_metrics(stacked: Metrics) -> Metrics:
    """Sums metrics of shape [num_microbatches] over that axis and over the devices."""
    return jax.lax.psum(jax.tree.map(lambda array: array.sum(axis=0), stacked), BATCH_AXIS)


def _replace_params(variables: Variables, params: Variables) -> Variables:
    return variables | {"params": variables["params"] | params}
