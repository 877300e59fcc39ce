"""The only internal names of this checkout and of the reference that the probes depend on."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tools.benchmark.h100 import to_abstract


class StepPrograms(NamedTuple):
    """The steps of a stage that is about to train.

    Attributes:
        step_groups: The steps of an epoch, grouped by shape.
        get_text_batch: Maps a step to its batch, without regions.
        lower_step: Maps a step to all of its programs, each a `jax.stages.Lowered`.
    """

    step_groups: list[list[int]]
    get_text_batch: Callable[[int], Any]
    lower_step: Callable[[int], list[Any]]


class Adapter(NamedTuple):
    """Names in the form `module:attribute`, and the function that lowers a version's steps.

    Attributes:
        init_variables: The model's method that initializes its variables from a seed.
        check_captioner: The function that refuses to train ImagiT with an untrained captioner.
        shuffle_epoch: The sampler's method that returns an epoch's `(shape, slots)` in order.
        init_loop_config: The constructor that takes `validate_every` and `max_steps_keyword`.
        max_steps_keyword: Its keyword for the step at which the loop stops.
        init_loop: The loop's constructor, which takes the keywords `validate` and `writer`.
        train_step: The function from `(..., state, batch)` to `(state, metrics)`.
        train_stage: The function that compiles and trains a stage, whose model is initialized.
        get_step_programs: Takes a device, followed by the arguments of `train_stage`.
    """

    init_variables: str
    check_captioner: str
    shuffle_epoch: str
    init_loop_config: str
    max_steps_keyword: str
    init_loop: str
    train_step: str
    train_stage: str
    get_step_programs: Callable[..., StepPrograms]


def wrap_function(name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces the function `module:attribute` by `wrapper(original, *arguments, **keywords)`.

    A module that has already imported the function by name keeps the original.
    """
    module_name, _, path = name.partition(":")
    owner_path, _, attribute = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module_name}:{owner_path}")
    original = getattr(owner, attribute)
    setattr(owner, attribute, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def skip_initialization(adapter: Adapter) -> None:
    """Makes all variables zero, which compiles no initializer."""
    import jax

    def create_zeros(original: Any, model: Any, seed: int) -> Any:
        shapes = jax.eval_shape(lambda: original(model, seed))
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    wrap_function(adapter.init_variables, create_zeros)


def _get_current_programs(
    device: Any,
    *,
    updates: Any,
    variables: Any,
    dropout: Any,
    compute_config: Any,
    train_batches: Any,
    **_: Any,
) -> StepPrograms:
    from vgmt_jax.training.batch_feed import load_resident_data
    from vgmt_jax.training.compiled_step import CompiledStep
    from vgmt_jax.training.data_parallel import DataParallel

    sampler, resident_data = train_batches.sampler, to_abstract(load_resident_data(train_batches))
    step_fn = CompiledStep(
        updates, dropout, compute_config, DataParallel([device]), variables, resident_data
    )
    return StepPrograms(
        sampler.group_by_shape(range(sampler.steps_per_epoch)),
        sampler.get_batch,
        lambda step: [step_fn.lower(step_fn.state_shapes, sampler.get_indices(step))],
    )


def prepare_loop(flags: list[str]) -> tuple[Any, Any, Any]:
    """Runs this checkout's `vgmt train` up to its first step, once in a process.

    Returns:
        The `TrainingLoop`, the state that its `step_fn` takes, and the training `BatchSampler`.
    """
    samplers = []

    class LoopReadyError(Exception):
        pass

    def record_sampler(original: Any, **keywords: Any) -> Any:
        samplers.append(keywords["train_batches"].sampler)
        return original(**keywords)

    def interrupt_loop(_original: Any, loop: Any, checkpoint: Any) -> None:
        raise LoopReadyError(loop, checkpoint.state, samplers[0])

    wrap_function(CURRENT.train_stage, record_sampler)
    wrap_function(CURRENT.check_captioner, lambda *_: None)
    wrap_function("vgmt_jax.training.loop:TrainingLoop.run", interrupt_loop)
    from vgmt_jax.main import main

    try:
        status = main(["train", *flags])
    except LoopReadyError as error:
        return error.args
    raise RuntimeError(f"`vgmt train` ended with status {status} before its first step")


def _get_reference_programs(device: Any, run: Any, variables: Any, _record: Any) -> StepPrograms:
    import jax
    from vgmt_jax.experiment.tasks import Job, updates_of
    from vgmt_jax.training.devices import Devices

    from vgmt_jax.training.step import initial_state, train_step

    stage, sampler = run.stage, run.plan
    job = Job(run.model, stage.settings, stage.train, stage.store, stage.vocabulary)
    updates = updates_of(stage.task, job, run.timetable.steps, run.epoch_steps)
    state = jax.eval_shape(functools.partial(initial_state, updates=updates, seed=0), variables)
    step_function = functools.partial(train_step, updates, stage.settings.dropout, run.how)
    jitted = Devices([device]).jit(step_function, donate=True)
    return StepPrograms(
        sampler.by_shape(range(sampler.steps_per_epoch)),
        sampler.batch,
        lambda step: [jitted.lower(state, to_abstract(sampler.batch(step, stage.store)))],
    )


CURRENT = Adapter(
    init_variables="vgmt_jax.models.base:Model.init_variables",
    check_captioner="vgmt_jax.tasks.imagit:ImagiTTask.check_init",
    shuffle_epoch="vgmt_jax.data.sampler:BatchSampler._shuffle_epoch",
    init_loop_config="vgmt_jax.training.loop_config:LoopConfig.__init__",
    max_steps_keyword="max_steps",
    init_loop="vgmt_jax.training.loop:TrainingLoop.__init__",
    train_step="vgmt_jax.training.step:train_step",
    train_stage="vgmt_jax.training.trainer:run_training",
    get_step_programs=_get_current_programs,
)
REFERENCE = Adapter(  # commit c0f3a7b
    init_variables="vgmt_jax.models.base:Model.initial_variables",
    check_captioner="vgmt_jax.experiment.preparation:_check_settings",
    shuffle_epoch="vgmt_jax.data.batches:BatchPlan._shuffle",
    init_loop_config="vgmt_jax.training.loop:Timetable.__init__",
    max_steps_keyword="cap",
    init_loop="vgmt_jax.training.loop:Loop.__init__",
    train_step="vgmt_jax.training.step:train_step",
    train_stage="vgmt_jax.experiment.stage:_StageRun.train",
    get_step_programs=_get_reference_programs,
)
