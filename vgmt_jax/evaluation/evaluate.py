"""Translates and scores test sets."""

from collections.abc import Mapping
from typing import NamedTuple, cast

from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.translator import Translator
from vgmt_jax.evaluation.contrastive import compute_contrastive_accuracy
from vgmt_jax.evaluation.data import CONTRASTIVE_SPLIT_NAME, EvaluationData
from vgmt_jax.evaluation.image_words import WordChoices, evaluate_image_words
from vgmt_jax.evaluation.imagination import (
    compute_imagined_features,
    evaluate_imagination,
    evaluate_retrieval,
)
from vgmt_jax.evaluation.overlap import add_overlap
from vgmt_jax.evaluation.results import Overlap, Results, SplitScores
from vgmt_jax.metrics.scores import Scorer
from vgmt_jax.metrics.settings import ScoringSettings


class Evaluation(NamedTuple):
    """The outputs of `evaluate_all`.

    Attributes:
        results: What `results.json` holds: the scores of each split, then of contrastive pairs.
        translations: The translations of each split's sentences, by split name.
    """

    results: Results
    translations: dict[str, list[str]]


def evaluate_all(
    translator: Translator,
    data: EvaluationData,
    scoring: ScoringSettings,
    *,
    overlaps: Mapping[str, Overlap] | None = None,
    image_word_choices: WordChoices | None = None,
) -> Evaluation:
    """Translates and scores every split of `data`, and scores its contrastive pairs.

    Args:
        translator: A model or an ensemble, with its search settings.
        data: What `load_evaluation_data` returned.
        scoring: The metrics to add to the default ones.
        overlaps: What `count_overlap` returned; each entry is added to its split's scores.
        image_word_choices: Groups of target words that only the image can tell apart. If given,
            each split also gets the accuracy on them.
    """
    results: Results = {}
    translations = {}
    for name, split in data.splits.items():
        translations[name], results[name] = evaluate_split(translator, split, scoring)
        if image_word_choices and len(split):
            results[name]["picture_words"] = evaluate_image_words(
                translator, split, translations[name], image_word_choices
            )
    if data.contrastive_pairs is not None:
        results[CONTRASTIVE_SPLIT_NAME] = compute_contrastive_accuracy(
            translator, *data.contrastive_pairs
        )
    if overlaps:
        results = {name: add_overlap(results[name], overlaps.get(name)) for name in results}
    return Evaluation(results, translations)


def evaluate_split(
    translator: Translator, split: Split, scoring: ScoringSettings
) -> tuple[list[str], SplitScores]:
    """Returns a split's translations and their scores. An empty split has only its counts."""
    if not len(split):
        return [], cast(SplitScores, split.get_counts())
    translations = translator.translate_split(split)
    scorer = Scorer([split.target], translator.metadata.target)
    scores = cast(SplitScores, {**split.get_counts(), **scorer.compute_all(translations, scoring)})
    if translator.model.imagines and len(translator.members) == 1:
        features = compute_imagined_features(translator.trained, split)
        scores["imagination"] = evaluate_imagination(translator, split, translations, features)
        retrieval = evaluate_retrieval(translator.trained, split, features)
        if retrieval:
            scores["retrieval"] = retrieval
    return translations, scores
