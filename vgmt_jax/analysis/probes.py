"""Masked-token probes of a pre-trained model, with true and with shuffled images."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from vgmt_jax.analysis.result import Interval, Result
from vgmt_jax.data.records import Array, Batch, TokenBatch
from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.batching import map_batched
from vgmt_jax.decoding.forced import encode_split
from vgmt_jax.evaluation.shuffles import make_shuffles
from vgmt_jax.metrics.differences import compare_by_group, serialize_comparison
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.base import Model, Variables
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.objectives.object_tokens import find_object_tokens, make_object_token_mask
from vgmt_jax.ops.cross_entropy import cross_entropy
from vgmt_jax.tokenization.tokenizer import EOS, MASK, NUM_SPECIAL_TOKENS

_MASK_PROBABILITY = 0.15

type _MaskFunction = Callable[[Batch], np.ndarray]  # returns [batch, length]: true where masked


class ProbeScores(Result, frozen=True):
    """Scores on the masked tokens. The loss difference is that of shuffled minus true images."""

    accuracy: float
    perplexity: float
    loss_difference: float | None = None
    loss_difference_ci95: Interval | None = None
    loss_p_value: float | None = None


class Probe(Result, frozen=True, kw_only=True):
    """One choice of masked tokens.

    Attributes:
        majority_accuracy: The accuracy of always predicting the most frequent masked token. It is
            None in format version 1.
        shuffled: The scores over all shuffles of the images; None without images.
    """

    num_tokens: int = msgspec.field(name="words")
    majority_accuracy: float | None = None
    true: ProbeScores
    shuffled: ProbeScores | None = None


class ProbesResult(Result, frozen=True):
    """All probes. One that masks no token, or that needs object labels and has none, is None."""

    num_sentences: int = msgspec.field(name="sentences")
    random_tokens: Probe | None = msgspec.field(default=None, name="masked_words")
    last_word_source: Probe | None = None
    last_word_target: Probe | None = None
    last_word_both: Probe | None = None
    object_words: Probe | None = None

    def get_probes(self) -> dict[str, Probe]:
        """Returns the probes that ran, by field name."""
        fields = msgspec.structs.asdict(self)
        return {name: value for name, value in fields.items() if isinstance(value, Probe)}


class _Totals(NamedTuple):
    """Sums over the masked tokens of each sentence pair, each [..., sentences]."""

    num_masked: Array
    num_correct: Array
    loss: Array


def run_probes(trained: TrainedModel, split: Split, train_split: Split | None) -> ProbesResult:
    """Masks tokens of each sentence pair in several ways, and scores the model's predictions.

    Args:
        trained: A masked language model.
        split: The test set. If it has images, only the pairs with one are used, even for a
            text-only model, so that models are comparable.
        train_split: The training set, in which the names of detected objects are found.
    """
    has_images = split.has_image.any()
    if has_images:
        split = split.select_with_images()
    tokenizer = trained.tokenizer
    is_word = np.array([any(map(str.isalnum, token)) for token in tokenizer.get_tokens()])
    is_word[:NUM_SPECIAL_TOKENS] = False
    source, target = (trained.metadata.model.languages.index(language) for language in split.text)

    def probe_last_words(*languages: int) -> Probe | None:
        def make_mask(batch: Batch) -> np.ndarray:
            masks = [make_last_word_mask(batch.source, is_word, index) for index in languages]
            return np.logical_or.reduce(masks)

        return _run_probe(trained, split, make_mask)

    object_words = None
    if has_images and train_split and train_split.store and train_split.store.spec.labels:
        pairs = encode_split(trained, train_split.select_with_images(), joined=True)
        object_tokens = find_object_tokens(pairs, train_split.store, len(tokenizer))
        make_object_mask = functools.partial(_make_object_mask, object_tokens)
        object_words = _run_probe(trained, split, make_object_mask)
    return ProbesResult(
        num_sentences=len(split),
        random_tokens=_run_probe(trained, split, _make_random_mask),
        last_word_source=probe_last_words(source),
        last_word_target=probe_last_words(target),
        last_word_both=probe_last_words(source, target),
        object_words=object_words,
    )


def make_last_word_mask(text: TokenBatch, is_word: np.ndarray, language: int) -> np.ndarray:
    """Selects the last token that is not punctuation in one sentence of each pair.

    Args:
        text: Sentence pairs, [batch, length].
        is_word: [vocabulary], false for punctuation and special tokens.
        language: The language index of the sentence.

    Returns:
        A boolean mask, [batch, length].
    """
    is_eligible = is_word[text.tokens] & (text.languages == language)
    return is_eligible & (is_eligible.cumsum(axis=1) == is_eligible.sum(axis=1, keepdims=True))


def _make_random_mask(batch: Batch) -> np.ndarray:
    """Each pair's random key is a hash of its tokens, so the mask is independent of batching."""
    text = batch.source
    keys = (text.tokens * (text.positions + 1) * text.segments).sum(axis=1)
    rng = TrainingRng.for_examples(0, 0, keys)
    random_scores = np.asarray(rng.uniform("probe", text.tokens.shape))
    return (random_scores < _MASK_PROBABILITY) & (text.segments > 0) & (text.tokens != EOS)


def _make_object_mask(object_tokens: np.ndarray, batch: Batch) -> np.ndarray:
    """Selects the names of detected objects in both languages, so neither reveals the other."""
    assert batch.regions is not None
    return np.asarray(make_object_token_mask(batch.source.tokens, batch.regions, object_tokens))


def _run_probe(trained: TrainedModel, split: Split, make_mask: _MaskFunction) -> Probe | None:
    model, variables = build_model(trained.metadata.model), jax.device_put(trained.variables)
    uses_images = trained.metadata.model.features is not None and split.has_image.any()
    examples = encode_split(trained, split, joined=True)
    # The true image determines the mask, whichever image the model then receives.
    masks_and_tokens = map_batched(
        examples, split.store, lambda _, batch: (make_mask(batch), batch.source.tokens), {}
    )
    masks = [mask for mask, _ in masks_and_tokens]
    labels = np.concatenate([token_ids[mask] for mask, token_ids in masks_and_tokens])
    if not len(labels):
        return None

    def compute_totals(variant: Split) -> _Totals:
        totals = map_batched(
            dataclasses.replace(examples, image_indices=variant.image_indices),
            split.store if uses_images else None,
            functools.partial(_predict_masked_tokens, model),
            variables,
            masks,
        )
        return _Totals(*np.array(totals).T)

    true_totals = compute_totals(split)
    shuffled_scores = None
    if uses_images:
        runs = [compute_totals(shuffle) for shuffle in make_shuffles(split)]
        shuffled_totals = _Totals(*np.stack(runs, axis=1))
        comparison = compare_by_group(
            true_totals.loss, shuffled_totals.loss, split.image_indices, true_totals.num_masked
        )
        shuffled_scores = msgspec.structs.replace(
            _summarize_totals(shuffled_totals), **serialize_comparison("loss", comparison)
        )
    return Probe(
        num_tokens=len(labels),
        majority_accuracy=round(100 * float(np.bincount(labels).max() / len(labels)), 2),
        true=_summarize_totals(true_totals),
        shuffled=shuffled_scores,
    )


def _summarize_totals(totals: _Totals) -> ProbeScores:
    num_masked = totals.num_masked.sum()
    return ProbeScores(
        accuracy=round(100 * float(totals.num_correct.sum() / num_masked), 2),
        perplexity=round(float(np.exp(totals.loss.sum() / num_masked)), 2),
    )


@functools.partial(jax.jit, static_argnums=0)
def _predict_masked_tokens(
    model: Model, variables: Variables, batch: Batch, mask: jax.Array
) -> _Totals:
    labels = batch.source.tokens
    text = batch.source._replace(tokens=jnp.where(mask, MASK, labels))
    logits = model.bind(variables).compute_logits(batch._replace(source=text))
    return _Totals(
        num_masked=mask.sum(axis=1),
        num_correct=(logits.argmax(axis=-1) == labels).sum(axis=1, where=mask),
        loss=cross_entropy(logits, labels).sum(axis=1, where=mask),
    )
