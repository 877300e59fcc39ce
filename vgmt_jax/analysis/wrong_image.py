"""The wrong-image test (Elliott 2018): a model that uses its image scores lower with another."""

import dataclasses
import logging
import statistics
from collections.abc import Sequence

import msgspec
import numpy as np

from vgmt_jax.analysis.inputs import AnalysisInputs, concatenate_splits
from vgmt_jax.analysis.result import Interval, Result
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.records import Regions
from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.forced import compute_sentence_losses
from vgmt_jax.decoding.translator import Translator
from vgmt_jax.evaluation.shuffles import make_shuffles
from vgmt_jax.metrics.differences import compare_by_group, reverse_comparison, serialize_comparison
from vgmt_jax.metrics.scores import Scorer

logger = logging.getLogger(__name__)


class ImageCondition(Result, frozen=True):
    """Scores with true, shuffled or blank images, as means over the condition's runs.

    Attributes:
        loss: The mean of `sentence_losses`.
        sentence_losses: Each sentence's mean negative log-probability per target token.
        changed_percent: The percentage of translations that differ from those with true images.
            It and the differences (this condition minus the true one) are None for true images.
    """

    bleu_tokenized: float
    chrf: float
    loss: float
    sentence_losses: list[float] = msgspec.field(name="losses")
    changed_percent: float | None = msgspec.field(default=None, name="changed")
    bleu_difference: float | None = None
    bleu_difference_ci95: Interval | None = None
    bleu_p_value: float | None = None
    loss_difference: float | None = None
    loss_difference_ci95: Interval | None = None
    loss_p_value: float | None = None


class WrongImageResult(Result, frozen=True, kw_only=True):
    """The three conditions, on the sentences that have an image.

    Attributes:
        line_numbers: Those of the analyzed split, then those of each pooled split.
    """

    num_sentences: int = msgspec.field(name="sentences")
    num_shuffles: int | None = msgspec.field(default=None, name="shuffles")  # not in version 1
    line_numbers: list[int] = msgspec.field(name="lines")
    true: ImageCondition
    shuffled: ImageCondition
    blank: ImageCondition


def analyze_wrong_images(
    inputs: AnalysisInputs, translator: Translator, translations: list[str]
) -> WrongImageResult:
    """Compares the split's `translations` with those from altered images, where it has images.

    The sentences of `inputs.pooled_splits` are added to the split's.
    """
    inputs.require_image_input()
    logger.info("Analyzing: wrong images")
    splits = [split.select_with_images() for split in (inputs.split, *inputs.pooled_splits)]
    split = concatenate_splits(splits)
    scorer = Scorer([split.target], translator.metadata.target)
    true_translations = [translations[index] for index in np.flatnonzero(inputs.split.has_image)]
    for pooled_split in filter(len, splits[1:]):
        true_translations += translator.translate_split(pooled_split, warn=False)
    true_losses = compute_sentence_losses(translator.members, split)

    def evaluate_condition(variants: Sequence[Split]) -> ImageCondition:
        runs = [translator.translate_split(variant, warn=False) for variant in variants]
        losses = np.stack(
            [compute_sentence_losses(translator.members, variant) for variant in variants]
        )
        bleu = scorer.compare_to_mean(
            runs, true_translations, "bleu_tokenized", groups=split.image_indices
        )
        loss = compare_by_group(true_losses, losses, split.image_indices)
        is_changed = np.array(runs) != np.array(true_translations)
        return msgspec.structs.replace(
            _average_runs(scorer, runs, losses),
            changed_percent=round(100 * float(is_changed.mean()), 2),
            **serialize_comparison("bleu", reverse_comparison(bleu)),
            **serialize_comparison("loss", loss),
        )

    shuffles = make_shuffles(split)
    return WrongImageResult(
        num_sentences=len(split),
        num_shuffles=len(shuffles),
        line_numbers=split.line_numbers.tolist(),
        true=_average_runs(scorer, [true_translations], true_losses[None]),
        shuffled=evaluate_condition(shuffles),
        blank=evaluate_condition([zero_images(split)]),
    )


def zero_images(split: Split) -> Split:
    """Returns the split with blank images: the same regions, with zero features and boxes."""
    if split.store is None:
        return split
    return dataclasses.replace(split, store=_ZeroedStore(split.store))


class _ZeroedStore(FeatureStore):
    """A view of a store that zeroes the features and boxes that it returns."""

    def __init__(self, store: FeatureStore) -> None:
        vars(self).update(vars(store))

    def lookup(self, indices: Sequence[int] | np.ndarray) -> Regions:
        regions = super().lookup(indices)
        return regions._replace(
            features=np.zeros_like(regions.features), boxes=np.zeros_like(regions.boxes)
        )


def _average_runs(scorer: Scorer, runs: Sequence[list[str]], losses: np.ndarray) -> ImageCondition:
    """Averages the scores of each run's translations, and `losses` [runs, sentences]."""
    run_scores = [scorer.compute_metrics(run, ["bleu_tokenized", "chrf"]) for run in runs]
    return ImageCondition(
        bleu_tokenized=round(statistics.fmean(run["bleu_tokenized"] for run in run_scores), 4),
        chrf=round(statistics.fmean(run["chrf"] for run in run_scores), 4),
        loss=float(losses.mean()),
        sentence_losses=losses.mean(axis=0).round(4).tolist(),
    )
