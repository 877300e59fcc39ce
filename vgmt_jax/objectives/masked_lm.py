"""MLM, TLM and vTLM. They differ only in their batches: a sentence, a pair, a pair with regions."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average

from vgmt_jax.data.records import Batch, Regions
from vgmt_jax.models.architectures.masked_lm import MaskedLMInputs
from vgmt_jax.models.base import Model, Variables
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.objectives import masking
from vgmt_jax.objectives.base import (
    LossOutput,
    add_auxiliary_outputs,
    bind_model,
    get_global_batch_indices,
    get_mutable_state,
    masked_average,
)
from vgmt_jax.objectives.feature_regression import FeatureRegression
from vgmt_jax.objectives.masking import MaskedPositions, MaskingSettings
from vgmt_jax.objectives.object_tokens import make_object_token_mask
from vgmt_jax.ops.cross_entropy import cross_entropy
from vgmt_jax.tokenization.tokenizer import EOS, MASK

_VALIDATION_MASKING_PROBABILITY = 0.15


@dataclasses.dataclass(frozen=True)
class MaskedLMLoss:
    """Cross-entropy on masked tokens, and a loss on the labels or the features of masked regions.

    Attributes:
        model: A model that takes `MaskedLMInputs`.
        settings: The masking probabilities and the weight of the region loss.
        object_tokens: The result of `find_object_tokens`, for `settings.object_preference`.
        regression: If given, it replaces the cross-entropy on the detector's labels.
    """

    model: Model
    settings: MaskingSettings
    object_tokens: np.ndarray | None = None
    regression: FeatureRegression | None = None

    def __call__(self, variables: Variables, batch: Batch, rng: TrainingRng | None) -> LossOutput:
        if rng is None:
            inputs, masked_tokens = _apply_validation_masking(batch)
            masked_regions = None
        else:
            inputs, masked_tokens, masked_regions = self.apply_masking(batch, rng)
        model = bind_model(self.model, variables)
        predict = model if self.regression is None else model.predict_features
        token_logits, region_outputs = predict(inputs, rng)

        labels = masked_tokens.gather(batch.source.tokens)
        is_target = masked_tokens.is_valid & (labels != MASK)  # `data.degrade` masks tokens too
        metrics = {"word_loss": masked_average(cross_entropy(token_logits, labels), is_target)}
        weights = {"word_loss": 1.0}
        if rng is None:
            metrics["word_accuracy"] = masked_average(token_logits.argmax(-1) == labels, is_target)
        if masked_regions is not None and batch.regions is not None and self.settings.label_weight:
            name, loss = self._compute_region_loss(region_outputs, batch.regions, masked_regions)
            metrics[name], weights[name] = loss, self.settings.label_weight
        return add_auxiliary_outputs(LossOutput(metrics, weights, get_mutable_state(model)), model)

    def _compute_region_loss(
        self, outputs: jax.Array, regions: Regions, masked_regions: MaskedPositions
    ) -> tuple[str, Average]:
        """Returns the name and the value of the loss of predicted features or label logits."""
        if self.regression is not None:
            features = jnp.take_along_axis(regions.features, masked_regions.positions[..., None], 1)
            losses = self.regression(outputs, features)
            return "feature_loss", masked_average(losses, masked_regions.is_valid)
        scores = masked_regions.gather(regions.scores)
        is_target = masked_regions.is_valid & (scores >= self.settings.min_label_score)
        losses = cross_entropy(outputs, masked_regions.gather(regions.labels))
        return "label_loss", masked_average(losses, is_target)

    def apply_masking(
        self, batch: Batch, rng: TrainingRng
    ) -> tuple[MaskedLMInputs, MaskedPositions, MaskedPositions | None]:
        """Samples the positions to predict, and corrupts them.

        Returns:
            The model's inputs, the token positions, and the region positions (None without images).
        """
        settings, source, regions = self.settings, batch.source, batch.regions
        sampling_weights = None
        if self.object_tokens is not None and regions is not None:
            is_object = make_object_token_mask(source.tokens, regions, self.object_tokens)
            sampling_weights = jnp.where(is_object, settings.object_preference, 1.0)
        masked_tokens = masking.sample_token_positions(
            source, settings.word_rate, rng, sampling_weights
        )
        text = masking.corrupt_tokens(source, masked_tokens, self.model.spec.vocabulary_size, rng)
        if regions is None:
            return MaskedLMInputs(text, masked_tokens.positions), masked_tokens, None

        masked_regions = masking.sample_positions(
            regions.mask, settings.region_rate, rng, masking.REGION_STREAM
        )
        regions, takes_mask_embedding = masking.corrupt_regions(
            regions, masked_regions, settings.regions, rng
        )
        inputs = MaskedLMInputs(
            text, masked_tokens.positions, regions, masked_regions.positions, takes_mask_embedding
        )
        return inputs, masked_tokens, masked_regions


def _apply_validation_masking(batch: Batch) -> tuple[MaskedLMInputs, MaskedPositions]:
    """Masks the same tokens in every validation, never `</s>`, and leaves the regions unchanged."""
    text = batch.source
    rng = TrainingRng.for_examples(0, 0, get_global_batch_indices(len(text.tokens)))
    is_eligible = (text.segments > 0) & (text.tokens != EOS)
    masked_tokens = masking.sample_positions(
        is_eligible, _VALIDATION_MASKING_PROBABILITY, rng, masking.TOKEN_STREAM
    )
    text = text._replace(tokens=jnp.where(masked_tokens.is_selected, MASK, text.tokens))
    return MaskedLMInputs(text, masked_tokens.positions, batch.regions), masked_tokens
