"""Optimizers and learning-rate schedules."""

import collections
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from vgmt_jax.models.base import Variables
from vgmt_jax.ops.newton_schulz import orthogonalize
from vgmt_jax.settings import Count, Fraction, Positive, Settings, Weight
from vgmt_jax.training.param_layout import KERNEL_STACK, get_matrix_shape


class OptimizerSettings(Settings, frozen=True):
    """The hyperparameters of one optimizer and its schedule."""

    learning_rate: Weight = 0.004  # Adam's peak learning rate
    muon_rate: Weight = 0.0  # if above 0, Muon trains the weight matrices at this learning rate
    weight_decay: Weight = 0.0  # decoupled, on the weight matrices
    beta1: Fraction = 0.9
    beta2: Fraction = 0.98
    clip_norm: Weight = 0.0  # the maximum global norm of the gradients; 0 does not clip
    schedule: Literal["linear", "constant", "inverse_sqrt", "halving"] = "linear"
    warmup_steps: Count = 0
    halving_epochs: Positive = 100


def make_schedule(
    settings: OptimizerSettings, num_steps: int, steps_per_epoch: int
) -> optax.Schedule:
    """Builds the multiplier of the learning rates: a linear warm-up to 1, then a decay.

    Args:
        settings: Selects the decay and the number of warm-up steps.
        num_steps: The length of the linear schedule, of which at most a quarter is warm-up.
        steps_per_epoch: Converts `settings.halving_epochs` to steps.

    Returns:
        A function of the number of updates already applied. It is positive for every update.
    """
    warmup_steps = max(1, settings.warmup_steps)
    if settings.schedule == "linear":
        warmup_steps = min(warmup_steps, max(1, num_steps // 4))
    warmup = optax.linear_schedule(0.0, 1.0, warmup_steps)
    linear_decay = optax.linear_schedule(1.0, 0.0, num_steps + 1 - warmup_steps, warmup_steps)
    halve = optax.exponential_decay(1.0, transition_steps=1, decay_rate=0.5)
    halving_steps = settings.halving_epochs * steps_per_epoch
    decays: dict[str, optax.Schedule] = {  # functions of the 1-based step
        "linear": linear_decay,
        "constant": optax.constant_schedule(1.0),
        "inverse_sqrt": lambda step: jnp.sqrt(warmup_steps / step),  # Optax has none
        # Optax's `staircase` floors a float32 quotient, which can halve one step late.
        "halving": lambda step: halve((step - 1) // halving_steps),
    }
    decay = decays[settings.schedule]
    return lambda count: jnp.minimum(warmup(count + 1), decay(count + 1))


def make_optimizer(
    settings: OptimizerSettings, num_steps: int, steps_per_epoch: int
) -> optax.GradientTransformation:
    """Builds Adam, or Muon for the kernels and Adam for the other parameters.

    The order of the transformations and the labels `matrices` and `others` are checkpoint paths.
    The arguments are those of `make_schedule`.
    """
    adam = optax.scale_by_adam(settings.beta1, settings.beta2)
    matrices = optax.chain(
        _scale_by_stacked_muon() if settings.muon_rate else adam,
        optax.add_decayed_weights(settings.weight_decay),
        optax.scale(-(settings.muon_rate or settings.learning_rate)),
    )
    others = optax.chain(adam, optax.scale(-settings.learning_rate))
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(),
        optax.partition({"matrices": matrices, "others": others}, _label_params),
        optax.scale_by_schedule(make_schedule(settings, num_steps, steps_per_epoch)),
    )


def _label_params(params: Variables) -> Variables:
    return jax.tree.map_with_path(
        lambda path, _: "matrices" if path[-1].key in ("kernel", KERNEL_STACK) else "others", params
    )


def _scale_by_stacked_muon() -> optax.GradientTransformation:
    """Optax's Muon on stacks of equally shaped matrices: a few large matmuls, not hundreds."""
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    # With no iterations it returns the normalized momentum, which `orthogonalize` takes.
    muon = optax.contrib.scale_by_muon(
        ns_steps=0, weight_dimension_numbers=lambda stacks: dict.fromkeys(stacks, axes)
    )

    def compute_updates(
        grads: Variables, state: optax.OptState, params: Variables | None = None
    ) -> tuple[Variables, optax.OptState]:
        stacks, state = muon.update(_stack_kernels(grads), state)
        for shape_key, stack in orthogonalize(stacks).items():
            _, fan_in, fan_out = stack.shape
            # Muon's usual scale gives a layer with more outputs than inputs a larger step.
            stacks[shape_key] = stack * max(1, fan_out / fan_in) ** 0.5

        def take_update(path: jax.tree_util.KeyPath, grad: jax.Array) -> jax.Array:
            shape_key, matrices = _as_stack(path, grad)
            update, stacks[shape_key] = jnp.split(stacks[shape_key], [len(matrices)])
            return update.reshape(grad.shape)

        return jax.tree.map_with_path(take_update, grads), state

    return optax.GradientTransformation(
        lambda params: muon.init(_stack_kernels(params)), compute_updates
    )


def _stack_kernels(kernels: Variables) -> dict[str, jax.Array]:
    """Returns one [num_kernels, fan_in, fan_out] array per shape, in the order of the leaves."""
    stacks_by_shape = collections.defaultdict(list)
    for path, kernel in jax.tree.leaves_with_path(kernels):
        shape_key, stack = _as_stack(path, kernel)
        stacks_by_shape[shape_key].append(stack)
    return {shape_key: jnp.concatenate(stacks) for shape_key, stacks in stacks_by_shape.items()}


def _as_stack(path: jax.tree_util.KeyPath, kernel: jax.Array) -> tuple[str, jax.Array]:
    """Returns `<fan_in>x<fan_out>`, which is a checkpoint path, and the leaf as a stack."""
    if path[-1].key != KERNEL_STACK:
        kernel = kernel.reshape(1, *get_matrix_shape(kernel.shape))
    return f"{kernel.shape[1]}x{kernel.shape[2]}", kernel
