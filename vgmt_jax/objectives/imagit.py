"""ImagiT's objectives: the captioner's, the discriminator's and the generator's (section 3.5).

Each loss is a mean, over tokens or over sentences, where the paper has sums.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from clu.metrics import Average
from jax.nn import softplus  # -log D is softplus(-logit), and -log(1 - D) is softplus(logit)

from vgmt_jax.data.records import Array, Batch, TokenBatch
from vgmt_jax.models.architectures.imagit import ImaginedFeatures, ImagiT
from vgmt_jax.models.base import Variables
from vgmt_jax.models.imagination.generator import Condition
from vgmt_jax.models.layers import masked_mean
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.objectives.base import (
    LossOutput,
    add_auxiliary_outputs,
    all_gather_batch,
    bind_model,
    get_global_batch_indices,
    get_mutable_collections,
    get_mutable_state,
    masked_average,
)
from vgmt_jax.objectives.translation import TranslationLoss
from vgmt_jax.ops.cross_entropy import cross_entropy
from vgmt_jax.settings import Settings, Weight
from vgmt_jax.tokenization.tokenizer import MASK


class ImagiTLossWeights(Settings, frozen=True):
    """The weight of each loss; 0 turns it off."""

    translation: Weight = 40.0  # the paper's lambda 2
    captioning: Weight = 20.0  # lambda 1
    adversarial: Weight = 1.0
    kl: Weight = 1.0
    ranking: Weight = 10.0
    mismatch: Weight = 1.0  # the discriminator's, on a real image with another image's sentence
    margin: Weight = 0.1  # of the ranking loss


class GeneratorPass(NamedTuple):
    """The pass through the encoder and the generator, which a step's two updates share."""

    imagined: ImaginedFeatures
    target: TokenBatch | None  # with any subword noise
    collections: Variables  # the batch statistics and auxiliary outputs


@dataclasses.dataclass(frozen=True)
class CaptioningLoss:
    """Equation 10 on real images, which pre-trains the captioner."""

    model: ImagiT

    def __call__(self, variables: Variables, batch: Batch, rng: TrainingRng | None) -> LossOutput:
        assert batch.regions is not None
        model = bind_model(self.model, variables)
        loss = compute_captioning_loss(model, model.pool_image(batch.regions), batch.source, rng)
        output = LossOutput({"captioning_loss": loss}, {"captioning_loss": 1.0})
        return add_auxiliary_outputs(output, model)


@dataclasses.dataclass(frozen=True)
class DiscriminatorLoss:
    """Equation 16, and a term for mismatched pairs, without which D can ignore the sentence."""

    model: ImagiT
    weights: ImagiTLossWeights

    def run_forward(
        self, variables: Variables, batch: Batch, rng: TrainingRng | None
    ) -> GeneratorPass:
        return _run_generator(self.model, variables, batch, rng)

    def __call__(
        self,
        variables: Variables,
        batch: Batch,
        rng: TrainingRng | None,
        forward: GeneratorPass | None = None,
    ) -> LossOutput:
        regions = batch.regions
        if regions is None or not self.weights.adversarial:
            return LossOutput({}, {})
        model = bind_model(self.model, variables)
        discriminator = model.discriminator
        imagined = (forward or self.run_forward(variables, batch, rng)).imagined
        real = discriminator.encode_image(model.whitening(regions.features), regions.mask)
        fake = discriminator.encode_image(imagined.tokens, imagined.mask)
        real_logits = _score_image(model, real, imagined.sentence)
        fake_logits = _score_image(model, fake, imagined.sentence)
        loss = (softplus(-real_logits) + softplus(fake_logits)).sum(axis=0) / 2

        example_mask = imagined.mask[:, 0]
        negative_mask = make_negative_mask(model.pool_image(regions), example_mask)
        has_negative = negative_mask.any(axis=1)
        other_sentence = all_gather_batch(imagined.sentence)[_find_next_negative(negative_mask)]
        mismatched = discriminator.score_conditional(real, other_sentence)
        metrics = {
            "discriminator_loss": masked_average(loss, example_mask),
            "mismatch_loss": masked_average(softplus(mismatched) / 2, has_negative),
            "real_over_imagined": masked_average(real_logits[0] > fake_logits[0], example_mask),
            "matched_over_mismatched": masked_average(real_logits[1] > mismatched, has_negative),
        }
        weights = {"discriminator_loss": 1.0, "mismatch_loss": self.weights.mismatch}
        return add_auxiliary_outputs(LossOutput(metrics, weights), model)


@dataclasses.dataclass(frozen=True)
class GeneratorLoss:
    """Equation 15.

    A batch without images has only the translation loss, and one without targets only the others.
    """

    model: ImagiT
    weights: ImagiTLossWeights
    translation: TranslationLoss

    def run_forward(
        self, variables: Variables, batch: Batch, rng: TrainingRng | None
    ) -> GeneratorPass:
        batch = self.translation.augment_batch(batch, rng)
        return _run_generator(self.model, variables, batch, rng)

    def __call__(
        self,
        variables: Variables,
        batch: Batch,
        rng: TrainingRng | None,
        forward: GeneratorPass | None = None,
    ) -> LossOutput:
        imagined, target, collections = forward or self.run_forward(variables, batch, rng)
        model = bind_model(self.model, variables | collections)
        losses = {}
        if batch.regions is not None:
            losses = self._compute_visual_losses(model, imagined, batch)
        if target is not None:
            logits = model.decode(model.aggregate(imagined, rng), target, rng)
            losses["translation"] = self.translation.compute_loss(logits, target, rng)
        output = LossOutput(
            metrics={f"{name}_loss": loss for name, loss in losses.items()},
            weights={f"{name}_loss": getattr(self.weights, name) for name in losses},
            state=get_mutable_state(model),
        )
        return add_auxiliary_outputs(output, model)

    def _compute_visual_losses(
        self, model: ImagiT, imagined: ImaginedFeatures, batch: Batch
    ) -> dict[str, Average]:
        assert batch.regions is not None
        example_mask = imagined.mask[:, 0]
        pooled = masked_mean(imagined.tokens.astype(jnp.float32), imagined.mask)
        real = model.pool_image(batch.regions)
        ranking_loss = compute_ranking_loss(pooled, real, example_mask, self.weights.margin)
        return {
            "adversarial": masked_average(compute_adversarial_loss(model, imagined), example_mask),
            "captioning": compute_captioning_loss(model, pooled, batch.source, None),
            "kl": masked_average(compute_kl_loss(imagined.condition), example_mask),
            "ranking": masked_average(ranking_loss, example_mask),
        }


def compute_captioning_loss(
    model: ImagiT, image: jax.Array, text: TokenBatch, rng: TrainingRng | None
) -> Average:
    """Equation 10: returns the loss of `text` given `image` [batch, visual_width], per token.

    Tokens that `data.degrade` masked are not targets.
    """
    logits = model.captioner(image, text.tokens[:, :-1], rng)
    labels = text.tokens[:, 1:]
    is_target = (text.segments[:, 1:] > 0) & (labels != MASK)
    return masked_average(cross_entropy(logits, labels), is_target)


def compute_adversarial_loss(model: ImagiT, imagined: ImaginedFeatures) -> jax.Array:
    """Equation 14: returns the generator's adversarial loss, [batch]."""
    fake = model.discriminator.encode_image(imagined.tokens, imagined.mask)
    return softplus(-_score_image(model, fake, imagined.sentence)).sum(axis=0) / 2


def compute_kl_loss(condition: Condition) -> jax.Array:
    """Returns KL(condition || standard normal), averaged over the dimensions, [batch]."""
    mean, log_variance = condition
    return (mean**2 + jnp.exp(log_variance) - 1 - log_variance).mean(axis=-1) / 2


def compute_ranking_loss(
    imagined: jax.Array, real: jax.Array, example_mask: jax.Array, margin: float
) -> jax.Array:
    """Computes a hinge loss on cosine similarity, summed over the global batch's other images.

    Args:
        imagined: The pooled imagined tokens, [batch, visual_width].
        real: The pooled real images, [batch, visual_width].
        example_mask: False for padding, [batch].
        margin: By how much the example's image should be more similar than each other image.

    Returns:
        [batch]
    """
    positives = (l2_normalize(imagined) * l2_normalize(real)).sum(axis=-1, keepdims=True)
    negatives = l2_normalize(imagined) @ all_gather_batch(l2_normalize(real)).T
    losses = jax.nn.relu(margin + negatives - positives)
    return (losses * make_negative_mask(real, example_mask)).sum(axis=-1)


def make_negative_mask(real: jax.Array, example_mask: jax.Array) -> jax.Array:
    """Returns [batch, global_batch], true for each pair of examples whose images differ.

    Two captions of one image are not each other's negatives, and padding has none.
    """
    is_different = (real[:, None] != all_gather_batch(real)).any(axis=-1)
    return is_different & example_mask[:, None] & all_gather_batch(example_mask)


def l2_normalize(x: Array) -> jax.Array:
    """Scales `x` to unit length along its last axis."""
    return x * jax.lax.rsqrt((x**2).sum(axis=-1, keepdims=True) + 1e-12)


def _run_generator(
    model: ImagiT, variables: Variables, batch: Batch, rng: TrainingRng | None
) -> GeneratorPass:
    bound_model = bind_model(model, variables)
    imagined = bound_model.imagine(batch.source, rng, has_images=batch.regions is not None)
    return GeneratorPass(imagined, batch.target, get_mutable_collections(bound_model))


def _score_image(model: ImagiT, image: jax.Array, sentence: jax.Array) -> jax.Array:
    """Returns the logits of D(x) and D(x, s), [2, batch]."""
    unconditional = model.discriminator.score_unconditional(image)
    return jnp.stack([unconditional, model.discriminator.score_conditional(image, sentence)])


def _find_next_negative(negative_mask: jax.Array) -> jax.Array:
    """Returns the global index of the first negative after each example, cyclically, [batch]."""
    batch_size, global_batch_size = negative_mask.shape
    offsets = jnp.arange(global_batch_size) - get_global_batch_indices(batch_size)[:, None]
    distances = offsets % global_batch_size
    return jnp.where(negative_mask, distances, global_batch_size).argmin(axis=1)
