"""One stage of a shipped config on real text, prepared for JAX and for the PyTorch baseline."""

import functools
import math
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
import optax

from tools.benchmark.stages import IMAGE_COUNT, write_random_store
from tools.benchmark.training_job import (
    BaselineBatch,
    BaselineConfig,
    BaselineJob,
    OptimizerGroup,
    StepResult,
    WorkloadSpec,
)
from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.examples import Examples, collate, make_examples
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.records import Batch, TokenBatch
from vgmt_jax.data.sampler import BatchSampler
from vgmt_jax.experiment.config import load_config, parse_experiment
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.models.spec import ModelSpec
from vgmt_jax.objectives.translation import shift_labels
from vgmt_jax.pytorch import weight_names
from vgmt_jax.tasks.base import TrainingInputs
from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer
from vgmt_jax.training.data_parallel import DataParallel
from vgmt_jax.training.step import ComputeConfig, compute_gradients
from vgmt_jax.training.updates import UpdateSpec, build_update

_BASELINE_BATCH_COUNT = 4
_EPOCH_COUNT = 100  # sets only the length of the learning-rate schedule
_LANGUAGES = ("de", "en", "img")


class Workload:
    """The model, data and updates of the stage that `spec` selects, with random features."""

    def __init__(self, spec: WorkloadSpec) -> None:
        experiment = parse_experiment(load_config(spec.config, spec.overrides))
        self.stage = stage = experiment.stages[spec.stage]
        task, tokenizer = experiment.build_task(spec.stage), _train_tokenizer(spec.data)
        self.compute_config = ComputeConfig(spec.precision)

        split = Corpus(spec.data, "en", "de").read("train", None, "error")
        examples, _ = make_examples(
            split, task.layout, tokenizer, _LANGUAGES, experiment.data.max_length
        )
        self.examples = examples[np.lexsort(examples.get_lengths().T)]
        self.store, feature_spec = None, None
        if stage.architecture != "nmt":
            size = "paper" if spec.config.endswith(":paper") else "small"
            self.store = FeatureStore(write_random_store(spec.scratch, size))
            feature_spec = self.store.spec
            self.examples = Examples(self.examples.sides, np.arange(len(examples)) % IMAGE_COUNT)

        options = experiment.options.get(stage.architecture, {})
        model_spec = ModelSpec(
            stage.architecture, experiment.model, len(tokenizer), _LANGUAGES, feature_spec, options
        )
        self.model = build_model(model_spec)
        self.variables = self.model.init_variables(0)
        self.sampler = BatchSampler(
            self.examples, stage.batch_size, 0, pack=self.model.supports_packing
        )
        inputs = TrainingInputs(self.model, self.examples, self.store, tokenizer)
        self._update_specs = task.build_update_specs(inputs)
        steps_per_epoch = self.sampler.steps_per_epoch
        self.updates = [
            build_update(update_spec, _EPOCH_COUNT * steps_per_epoch, steps_per_epoch)
            for update_spec in self._update_specs
        ]

    def build_baseline_job(self) -> BaselineJob:
        """Converts the weights, hyperparameters and sample batches for the baseline."""
        stage, transformer = self.stage, self.model.spec.transformer
        weights = weight_names.flatten_variables(self.variables)
        weights |= weight_names.flatten_variables({"params": self.variables.get("constants", {})})
        return BaselineJob(
            architecture=stage.architecture,
            precision=self.compute_config.dtype.name,
            config=BaselineConfig(
                layer_count=transformer.layers,
                head_count=transformer.heads,
                pre_norm=transformer.norm == "pre",
                norm_epsilon=transformer.norm_epsilon,
                hidden_dropout=stage.dropout.hidden,
                attention_dropout=stage.dropout.attention,
                region_dropout=stage.dropout.regions,
            ),
            label_smoothing=getattr(stage, "label_smoothing", 0.0),  # masked LM stages have none
            loss_weights=msgspec.to_builtins(stage.losses) if self.model.imagines else {},
            weights=weights,
            updates=[_convert_optimizers(update_spec) for update_spec in self._update_specs],
            batches=[self._convert_batch(batch) for batch in self._build_sorted_batches()],
            steps_per_epoch=math.ceil(len(self.examples) / stage.batch_size),
        )

    def evaluate_step(self) -> StepResult:
        """Evaluates the baseline's first batch in JAX, without dropout."""

        def evaluate(variables: Any, batch: Batch) -> tuple[dict[str, jax.Array], jax.Array]:
            values = {}
            for update in self.updates:
                grads, metrics, _ = compute_gradients(
                    update, variables, batch, _create_rng(batch), self.compute_config
                )
                values |= {name: metric.compute() for name, metric in metrics.items()}
            return values, optax.tree.norm(grads)

        jitted_evaluate = DataParallel(jax.devices()[:1]).jit(evaluate)
        values, gradient_norm = jitted_evaluate(self.variables, self._build_sorted_batches()[0])
        losses = {name.removesuffix("_loss"): float(value) for name, value in values.items()}
        return StepResult(losses, float(gradient_norm))

    def _build_sorted_batches(self) -> list[Batch]:
        """Returns minimally padded batches, from evenly spaced quantiles of sentence length."""
        batch_size, lengths = self.stage.batch_size, self.examples.get_lengths()
        quantiles = (np.arange(_BASELINE_BATCH_COUNT) + 0.5) / _BASELINE_BATCH_COUNT
        batches = []
        for start in (quantiles * (len(lengths) - batch_size)).astype(int):
            indices = start + np.arange(batch_size)
            sides = zip(self.examples.sides, lengths[indices].max(axis=0), strict=True)
            source, *target = (collate(side, indices[:, None], length) for side, length in sides)
            regions = None
            if self.store is not None:
                regions = self.store.lookup(self.examples.image_indices[indices])
            batches.append(Batch(source, target[0] if target else None, regions))
        return batches

    def _convert_batch(self, batch: Batch) -> BaselineBatch:
        """Precomputes the masking, random samples and label indices, outside the timed step."""
        rng, source, regions = _create_rng(batch), batch.source, batch.regions
        converted: BaselineBatch = {}
        if batch.target is None:
            objective = self._update_specs[0].objective
            apply_masking = DataParallel(jax.devices()[:1]).jit(
                lambda _, batch: objective.apply_masking(batch, rng)
            )
            inputs, masked_tokens, masked_regions = apply_masking((), batch)
            converted["token_targets"] = _select_targets(source.tokens, masked_tokens.is_selected)
            converted["region_targets"] = _select_targets(
                regions.labels, masked_regions.is_selected
            )
            converted["masked_regions"] = inputs.masked_regions
            source, regions = inputs.text, inputs.regions
        else:
            labels = shift_labels(batch.target)
            converted["token_targets"] = _select_targets(labels, batch.target.segments)
            converted["target"] = _convert_text(batch.target)
        converted["source"] = _convert_text(source)
        if regions is not None:
            converted["regions"] = {
                "features": regions.features,
                "boxes": regions.boxes,
                "mask": regions.mask,
            }
        if self.model.imagines:
            options, batch_size = self.model.options, len(source.tokens)
            converted["caption_targets"] = _select_targets(
                source.tokens[:, 1:], source.segments[:, 1:]
            )
            converted["z"] = rng.normal("z", (batch_size, options.noise_size))
            converted["epsilon"] = rng.normal("condition", (batch_size, options.condition_size))
        return jax.tree.map(np.array, converted)


@functools.cache
def _train_tokenizer(data: Path) -> SentencePieceTokenizer:
    split = Corpus(data, "en", "de").read("train", None, "error")
    return SentencePieceTokenizer.learn([*split.source, *split.target])


def _create_rng(batch: Batch) -> TrainingRng:
    return TrainingRng.for_examples(0, 0, np.arange(len(batch.source.tokens)))


def _convert_optimizers(update_spec: UpdateSpec) -> list[OptimizerGroup]:
    return [
        OptimizerGroup(
            submodules=submodules,
            learning_rate=settings.learning_rate,
            muon_learning_rate=settings.muon_rate,
            betas=(settings.beta1, settings.beta2),
            weight_decay=settings.weight_decay,
            clip_norm=settings.clip_norm,
        )
        for submodules, settings in update_spec.optimizers.items()
    ]


def _convert_text(text: TokenBatch) -> dict[str, Any]:
    return {
        "token_ids": text.tokens,
        "positions": text.positions,
        "languages": text.languages,
        "segments": text.segments,
    }


def _select_targets(labels: Any, mask: Any) -> dict[str, Any]:
    """Returns the indices where `mask` [batch, length] is nonzero, and the labels there."""
    indices = np.nonzero(np.asarray(mask))
    return {"indices": indices, "labels": np.asarray(labels, np.int64)[indices]}
