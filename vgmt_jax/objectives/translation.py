"""The translation objective: cross-entropy on each next target token."""

import dataclasses

import jax
import jax.numpy as jnp
from clu.metrics import Average

from vgmt_jax.data.records import Batch, TokenBatch
from vgmt_jax.models.base import Model, Variables
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.objectives.base import (
    LossOutput,
    add_auxiliary_outputs,
    bind_model,
    get_mutable_state,
    masked_average,
)
from vgmt_jax.objectives.image_dropout import ImageDropout
from vgmt_jax.objectives.source_masking import SourceMasker
from vgmt_jax.objectives.subword_noise import SubwordSplitter
from vgmt_jax.ops.cross_entropy import cross_entropy
from vgmt_jax.tokenization.tokenizer import EOS


def shift_labels(text: TokenBatch) -> jax.Array:
    """Returns the next token at each position, [batch, length]; `</s>` at a sentence's last."""
    has_next = jnp.roll(text.positions, -1, axis=1) == text.positions + 1
    return jnp.where(has_next, jnp.roll(text.tokens, -1, axis=1), EOS)


@dataclasses.dataclass(frozen=True)
class TranslationLoss:
    """The teacher-forced cross-entropy, with the model's auxiliary losses.

    Attributes:
        model: A translation model.
        label_smoothing: Applied in training only.
        splitter: Applies subword noise to the source and the target, in training only.
        masker: Masks source words of the examples that keep their image, in training only.
        image_dropout: Applied in training only.
    """

    model: Model
    label_smoothing: float = 0.0
    splitter: SubwordSplitter | None = None
    masker: SourceMasker | None = None
    image_dropout: ImageDropout | None = None

    def __call__(self, variables: Variables, batch: Batch, rng: TrainingRng | None) -> LossOutput:
        model = bind_model(self.model, variables)
        batch = self.augment_batch(batch, rng)
        assert batch.target is not None
        metrics = {"translation_loss": self.compute_loss(model(batch, rng), batch.target, rng)}
        output = LossOutput(metrics, {"translation_loss": 1.0}, get_mutable_state(model))
        return add_auxiliary_outputs(output, model)

    def augment_batch(self, batch: Batch, rng: TrainingRng | None) -> Batch:
        """Applies image dropout, source masking and subword noise; none of them without `rng`."""
        if rng is None:
            return batch
        source, target, regions = batch
        if regions is not None:
            has_image = regions.mask.any(axis=1)
            if self.image_dropout is not None:
                regions, is_kept = self.image_dropout(regions, rng)
                has_image &= is_kept
            if self.masker is not None:
                source = self.masker(source, has_image, rng)
        if self.splitter is not None:
            source = self.splitter(source, rng, "split source")
            if target is not None:
                target = self.splitter(target, rng, "split target")
        return Batch(source, target, regions)

    def compute_loss(
        self, logits: jax.Array, target: TokenBatch, rng: TrainingRng | None
    ) -> Average:
        """Returns the per-token loss of `logits` [batch, target_length, vocabulary_size]."""
        smoothing = 0.0 if rng is None else self.label_smoothing
        losses = cross_entropy(logits, shift_labels(target), smoothing)
        return masked_average(losses, target.segments > 0)
