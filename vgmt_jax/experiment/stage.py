"""Runs one stage: builds its model, updates and batches, trains, and records the result."""

import functools
import logging
import math
from collections.abc import Sequence

import jax
import numpy as np
import optax

from vgmt_jax import distributed
from vgmt_jax.data import block_order
from vgmt_jax.data.examples import Examples
from vgmt_jax.data.feature_pipeline import stream_batches
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.image_names import NO_IMAGE
from vgmt_jax.data.records import Regions
from vgmt_jax.data.sampler import BatchSampler
from vgmt_jax.experiment.preparation import Stage
from vgmt_jax.experiment.schema import Experiment, TrainSettings
from vgmt_jax.experiment.synthetic import add_synthetic_pairs
from vgmt_jax.experiment.workdir import (
    CHECKPOINTS,
    PREPARED,
    RESULTS,
    TENSORBOARD,
    StageRecord,
    Workdir,
)
from vgmt_jax.model_io import SNAPSHOTS, TrainedModel
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.base import Model, Variables
from vgmt_jax.models.warm_start import warm_start
from vgmt_jax.output_safety import remove_owned
from vgmt_jax.paths import is_local
from vgmt_jax.tasks.base import StageSettings, TrainingInputs
from vgmt_jax.training.batch_feed import BatchSource
from vgmt_jax.training.loop_config import LoopConfig
from vgmt_jax.training.trainer import get_host_shard, run_training
from vgmt_jax.training.updates import build_update

logger = logging.getLogger(__name__)

_MAX_CALIBRATION_IMAGES = 4000


def run_stage(
    stage: Stage, earlier_stages: Sequence[Stage], experiment: Experiment, workdir: Workdir
) -> None:
    """Trains a stage, resumes it, or skips it if it has finished."""
    settings, init_model = stage.task.settings, None
    if stage.init_directory:
        init_model = TrainedModel.load(stage.init_directory, settings.init_step)
    init_checksum = init_model.compute_checksum() if init_model else ""

    record = workdir.record.stages.get(stage.name)
    if record and record.started_from != init_checksum:
        logger.info("%s: restarts, since %s has trained further", stage.name, settings.init)
        distributed.run_on_main_process(lambda: _remove_progress(stage, workdir))
    elif record and _is_finished(record, experiment.train.max_steps) and stage.directory.exists():
        logger.info("%s: finished at step %d", stage.name, record.steps)
        return

    if init_model and stage.data.monolingual:
        precision, cache_directory = experiment.train.resolved_precision, workdir.path / PREPARED
        stage = add_synthetic_pairs(stage, earlier_stages, init_model, precision, cache_directory)
    model = build_model(stage.metadata.model)
    variables = jax.device_get(model.init_variables(experiment.seed))
    if stage.data.store:
        sample = functools.partial(_sample_regions, stage.train.examples, stage.data.store)
        variables = model.calibrate(variables, sample)
    if init_model:
        variables = warm_start(
            variables, init_model.variables, copy_attention=settings.copy_attention
        )
    _train_stage(stage, model, variables, init_checksum, experiment, workdir)


def _train_stage(
    stage: Stage,
    model: Model,
    variables: Variables,
    init_checksum: str,
    experiment: Experiment,
    workdir: Workdir,
) -> None:
    task, settings, store = stage.task, stage.task.settings, stage.data.store
    make_sampler = functools.partial(
        BatchSampler,
        batch_size=settings.batch_size,
        pack=model.supports_packing,
        host_shard=get_host_shard(experiment.train),
    )
    block_length = _prepare_store_access(stage.train.examples, store, settings.batch_size)
    train_examples = _repeat_examples_with_images(stage.train.examples, settings.image_repeats)
    train_sampler = make_sampler(train_examples, seed=experiment.seed, block_length=block_length)
    steps_per_epoch = train_sampler.steps_per_epoch
    if settings.epoch_size:
        steps_per_epoch = math.ceil(settings.epoch_size / settings.batch_size)
    loop_config = _build_loop_config(settings, experiment.train, steps_per_epoch)
    specs = task.build_update_specs(
        TrainingInputs(model, stage.train.examples, store, stage.tokenizer)
    )
    record = _start_record(stage, variables, init_checksum, loop_config.num_steps, workdir)

    def save_model(best: Variables, latest: Variables, step: int) -> None:
        if not distributed.is_main_process():
            return
        _make_trained_model(stage, best).save(stage.directory)
        interval = settings.snapshot_every * loop_config.validate_every
        if interval and (step % interval == 0 or step == loop_config.num_steps):
            _make_trained_model(stage, latest).save_snapshot(stage.directory, step)

    def compute_validation_metrics(variables: Variables) -> dict[str, float]:
        return task.compute_validation_metrics(
            _make_trained_model(stage, variables), stage.data.val
        )

    result = run_training(
        name=stage.name,
        updates=[build_update(spec, loop_config.num_steps, steps_per_epoch) for spec in specs],
        variables=variables,
        seed=experiment.seed,
        dropout=settings.dropout,
        compute_config=experiment.train,
        loop_config=loop_config,
        train_batches=_make_batch_source(train_sampler, store),
        val_batches=_make_batch_source(make_sampler(stage.val, seed=0), store),
        compute_validation_metrics=compute_validation_metrics,
        selection_metric=task.selection_metric,
        save_model=save_model,
        checkpoint_directory=workdir.path / CHECKPOINTS / stage.name,
        log_directory=workdir.path / TENSORBOARD / stage.name,
    )
    best_model, progress = _make_trained_model(stage, result.best_variables), result.progress
    distributed.run_on_main_process(lambda: best_model.save(stage.directory))
    record.stop_reason = result.stop_reason
    record.steps, record.seconds = progress.step, round(progress.seconds, 1)
    record.best_step, record.validations = progress.best_step, progress.validations
    workdir.save()


def _build_loop_config(
    settings: StageSettings, train: TrainSettings, steps_per_epoch: int
) -> LoopConfig:
    num_steps = max(settings.epochs * steps_per_epoch, settings.min_steps)
    return LoopConfig(
        num_steps=num_steps,
        validate_every=math.ceil(num_steps / (settings.validations or settings.epochs)),
        patience=settings.patience,
        max_steps=train.max_steps,
        log_every=train.log_every,
        checkpoint_seconds=60 * train.checkpoint_minutes,
        profile_steps=train.profile_steps,
    )


def _start_record(
    stage: Stage, variables: Variables, init_checksum: str, num_steps: int, workdir: Workdir
) -> StageRecord:
    """Records in `run.json` that the stage is running, and removes the results that it outdates."""
    record = workdir.record.stages[stage.name] = StageRecord(
        started_from=init_checksum,
        examples=len(stage.train.examples),
        with_image=int((stage.train.examples.image_indices != NO_IMAGE).sum()),
        too_long=stage.train.num_too_long,
        parameters=optax.tree.size(variables["params"]),
        schedule_steps=num_steps,
    )
    if distributed.is_main_process():
        (workdir.path / RESULTS).unlink(missing_ok=True)
    workdir.save()
    logger.info(
        f"{stage.name}: {stage.task.settings.objective} for {num_steps:,} steps on "
        f"{record.examples:,} examples ({record.with_image:,} with an image, {record.too_long:,} "
        f"more left out as too long); {record.parameters:,} parameters, a vocabulary of "
        f"{len(stage.tokenizer):,} tokens"
    )
    return record


def _is_finished(record: StageRecord, max_steps: int) -> bool:
    if record.stop_reason == "cap":  # the stored name for a stop at `max_steps`
        return 0 < max_steps <= record.steps
    return record.stop_reason is not None


def _remove_progress(stage: Stage, workdir: Workdir) -> None:
    """Removes the checkpoints, TensorBoard events and snapshots of a stage that must restart."""
    checkpoints = workdir.path / CHECKPOINTS / stage.name
    saved_steps = [path.parent.name for path in checkpoints.glob("*/_CHECKPOINT_METADATA")]
    remove_owned(checkpoints, [f"{step}/**" for step in saved_steps if step.isdecimal()])
    remove_owned(workdir.path / TENSORBOARD / stage.name, ["events.out.tfevents.*"])
    remove_owned(stage.directory / SNAPSHOTS, ["[0-9]*.safetensors"])


def _make_trained_model(stage: Stage, variables: Variables) -> TrainedModel:
    model = TrainedModel(stage.metadata, stage.tokenizer, variables)
    return model.drop_training_modules() if stage.is_final else model


def _repeat_examples_with_images(examples: Examples, num_repeats: int) -> Examples:
    counts = np.where(examples.image_indices != NO_IMAGE, num_repeats, 1)
    return examples[np.repeat(np.arange(len(examples)), counts)]


def _sample_regions(examples: Examples, store: FeatureStore) -> Regions:
    """Returns the regions of evenly spaced training images."""
    indices = examples.image_indices[examples.image_indices != NO_IMAGE]
    return store.lookup(indices[:: len(indices) // _MAX_CALIBRATION_IMAGES + 1])


def _prepare_store_access(examples: Examples, store: FeatureStore | None, batch_size: int) -> int:
    """Returns the block length in which to read the store; 0 reads it at random.

    A small store in a bucket is loaded into memory, since random reads would be slow there.
    """
    if store is None:
        return 0
    record_bytes, num_images = store.spec.record.itemsize, len(store.names)
    if not is_local(store.directory) and num_images * record_bytes < block_order.LARGE_STORE_BYTES:
        store.load_into_memory()
    num_used = min(int((examples.image_indices != NO_IMAGE).sum()), num_images)
    return block_order.compute_block_length(num_used, record_bytes, batch_size)


def _make_batch_source(sampler: BatchSampler, store: FeatureStore | None) -> BatchSource:
    return BatchSource(sampler, store, functools.partial(stream_batches, sampler, store))
