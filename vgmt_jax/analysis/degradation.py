"""Color deprivation and entity masking (ImagiT, section 5.2): recovery of masked source words."""

import dataclasses
import logging
from collections.abc import Sequence

import msgspec
import numpy as np

from vgmt_jax.analysis.inputs import AnalysisInputs, NotApplicableError
from vgmt_jax.analysis.result import Interval, Result
from vgmt_jax.analysis.word_alignment import ExpectedForms, extract_words, find_expected_forms
from vgmt_jax.data.mentions import Mentions, find_colors, find_entities, sample_mentions
from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.translator import Translator
from vgmt_jax.evaluation.imagination import make_zeroed_translator
from vgmt_jax.evaluation.shuffles import make_shuffles
from vgmt_jax.metrics.differences import compare_by_group, serialize_comparison
from vgmt_jax.metrics.scores import Scorer

logger = logging.getLogger(__name__)

ENTITY_MASK_PROBABILITIES = (0.0, 0.15, 0.3, 0.45, 0.6)

type _MaskedWordForms = Sequence[Sequence[set[str]]]  # [sentence][masked word]: accepted forms


class DegradationResult(Result, frozen=True):
    """Scores with some source words masked. Recovery is a percentage of the masked words.

    Attributes:
        recovered: Recovery from the masked source; None if no word was masked.
        recovered_unmasked: Recovery of the same words from the original source: the upper bound.
        recovered_true_image: Recovery on the sentences that have an image. It and the next four
            fields are None for a model that takes no image.
        recovered_wrong_image: The same, as a mean over shuffles of the images.
        recovered_difference: `recovered_wrong_image` minus `recovered_true_image`.
        recovered_zeroed: For a model that imagines features, recovery with them set to zero.
        zeroed_difference: `recovered_zeroed` minus `recovered`.
    """

    bleu_tokenized: float
    num_masked_words: int = msgspec.field(name="hidden_words")
    recovered: float | None
    recovered_unmasked: float | None = msgspec.field(name="recovered_intact")
    recovered_true_image: float | None = msgspec.field(default=None, name="recovered_true_picture")
    recovered_wrong_image: float | None = msgspec.field(
        default=None, name="recovered_wrong_picture"
    )
    recovered_difference: float | None = None
    recovered_difference_ci95: Interval | None = None
    recovered_p_value: float | None = None
    recovered_zeroed: float | None = None
    zeroed_difference: float | None = None
    zeroed_difference_ci95: Interval | None = None
    zeroed_p_value: float | None = None


def analyze_colors(
    inputs: AnalysisInputs, translator: Translator, unmasked_translations: list[str]
) -> DegradationResult:
    """Masks every color word of the source."""
    colors = find_colors(inputs.split, inputs.request.mention_files)
    if not colors:
        raise NotApplicableError("needs an English source, or --masking")
    logger.info("Analyzing: masked colors")
    expected = find_expected_forms(inputs, colors, "color")
    return _translate_masked(translator, inputs.split, colors, expected, unmasked_translations)


def analyze_entities(
    inputs: AnalysisInputs, translator: Translator, unmasked_translations: list[str]
) -> dict[str, DegradationResult]:
    """Masks growing samples of the source's entities. The keys are percentages, such as `15%`."""
    entities = find_entities(inputs.split, inputs.request.mention_files)
    if not entities:
        raise NotApplicableError("needs --masking, --entities or --words")
    logger.info("Analyzing: masked entities")
    expected = find_expected_forms(inputs, entities, "people")
    results = {}
    for probability in ENTITY_MASK_PROBABILITIES:
        masked_spans = sample_mentions(entities, probability)
        results[f"{probability:.0%}"] = _translate_masked(
            translator, inputs.split, masked_spans, expected, unmasked_translations
        )
    return results


def _translate_masked(
    translator: Translator,
    split: Split,
    masked_spans: Mentions,
    expected: ExpectedForms,
    unmasked_translations: list[str],
) -> DegradationResult:
    """Translates a split with some source words masked, and counts the words recovered.

    Args:
        translator: The model.
        split: The test set.
        masked_spans: The mentions to mask in each source sentence.
        expected: The accepted translations of at least those mentions.
        unmasked_translations: The model's translations of the original sources.
    """
    split = dataclasses.replace(split, masked_spans=masked_spans)
    translations = unmasked_translations
    if any(masked_spans):
        translations = translator.translate_split(split, warn=False)
    forms = [
        [sentence_forms[span] for span in spans]
        for sentence_forms, spans in zip(expected, masked_spans, strict=True)
    ]
    scorer = Scorer([split.target], translator.metadata.target)
    result = DegradationResult(
        bleu_tokenized=scorer.compute_metrics(translations, ["bleu_tokenized"])["bleu_tokenized"],
        num_masked_words=sum(map(len, masked_spans)),
        recovered=compute_recovery(translations, forms),
        recovered_unmasked=compute_recovery(unmasked_translations, forms),
    )
    if translator.model.imagines and any(masked_spans):
        result = _add_zeroed_recovery(result, translator, split, translations, forms)
    with_image = np.flatnonzero(split.has_image)
    if not translator.model.sees_pictures or not any(masked_spans[index] for index in with_image):
        return result
    return _add_wrong_image_recovery(
        result,
        translator,
        split.select_with_images(),
        [translations[index] for index in with_image],
        [forms[index] for index in with_image],
    )


def compute_recovery(translations: Sequence[str], forms: _MaskedWordForms) -> float | None:
    """Returns the percentage of masked words with an accepted form in their translation.

    The result is None if no word is masked.
    """
    word_count = sum(map(len, forms))
    if not word_count:
        return None
    return round(100 * float(_count_recovered(translations, forms).sum() / word_count), 2)


def _add_wrong_image_recovery(
    result: DegradationResult,
    translator: Translator,
    split: Split,
    true_translations: list[str],
    forms: _MaskedWordForms,
) -> DegradationResult:
    """Compares recovery with true and shuffled images. Every sentence of `split` has an image."""
    runs = [translator.translate_split(shuffle, warn=False) for shuffle in make_shuffles(split)]
    shuffled_totals = 100 * np.stack([_count_recovered(run, forms) for run in runs])
    true_totals = 100 * _count_recovered(true_translations, forms)
    word_counts = np.array([len(sentence_forms) for sentence_forms in forms])
    shuffled_recovery = shuffled_totals.mean(axis=0).sum() / word_counts.sum()
    comparison = compare_by_group(true_totals, shuffled_totals, split.image_indices, word_counts)
    return msgspec.structs.replace(
        result,
        recovered_true_image=compute_recovery(true_translations, forms),
        recovered_wrong_image=round(float(shuffled_recovery), 2),
        **serialize_comparison("recovered", comparison),
    )


def _add_zeroed_recovery(
    result: DegradationResult,
    translator: Translator,
    split: Split,
    translations: list[str],
    forms: _MaskedWordForms,
) -> DegradationResult:
    """Compares recovery with the imagined features and with zeros in their place."""
    zeroed_translations = make_zeroed_translator(translator).translate_split(split, warn=False)
    comparison = compare_by_group(
        100 * _count_recovered(translations, forms),
        100 * _count_recovered(zeroed_translations, forms)[None],
        np.arange(len(split)),
        np.array([len(sentence_forms) for sentence_forms in forms]),
    )
    return msgspec.structs.replace(
        result,
        recovered_zeroed=compute_recovery(zeroed_translations, forms),
        **serialize_comparison("zeroed", comparison),
    )


def _count_recovered(translations: Sequence[str], forms: _MaskedWordForms) -> np.ndarray:
    """Returns [sentences]: the number of masked words with an accepted form in the translation."""
    counts = []
    for translation, sentence_forms in zip(translations, forms, strict=True):
        words = extract_words(translation)
        is_recovered = [
            any(extract_words(form) <= words for form in word_forms)
            for word_forms in sentence_forms
        ]
        counts.append(sum(is_recovered))
    return np.array(counts)
