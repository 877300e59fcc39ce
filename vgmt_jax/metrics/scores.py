"""Corpus scores, their confidence intervals, and paired comparisons of systems."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from vgmt_jax.errors import UserError
from vgmt_jax.metrics import significance
from vgmt_jax.metrics.base import Metric
from vgmt_jax.metrics.differences import Comparison, serialize_comparison
from vgmt_jax.metrics.inputs import Sentences, read_scoring_inputs
from vgmt_jax.metrics.lexical import compute_lexical_accuracy
from vgmt_jax.metrics.meteor import compute_meteor
from vgmt_jax.metrics.results import TextScores
from vgmt_jax.metrics.selection import get_metric_type, select_metrics
from vgmt_jax.metrics.settings import ScoringSettings
from vgmt_jax.metrics.tokenization import ScoringTokenizer
from vgmt_jax.paths import as_path
from vgmt_jax.text_files import normalize_text


def compute_scores(
    hypotheses: Sentences,
    references: Sentences | Sequence[Sentences],
    language: str,
    *,
    baseline: Sentences | None = None,
    metrics: Sequence[str] = (),
    paraphrases: str | Path = "",
    mlt: str | Path = "",
) -> TextScores:
    """Scores raw translations against raw references, as `vgmt score` does.

    Args:
        hypotheses: The translations: a list of sentences, or a file with one per line.
        references: One reference set, in either of those forms, or a list of reference sets. Each
            has a sentence for every hypothesis. A list of strings is one set of sentences, unless
            all of them name local files.
        language: The target language's tag, such as `de`.
        baseline: Another system's translations, for a paired significance test on each metric.
        metrics: The names of metrics to add to the default ones, such as `ter` and `chrf++`.
        paraphrases: METEOR's paraphrase table for the target language.
        mlt: A file of ambiguous words for lexical accuracy, or a directory of such files.

    Returns:
        What `vgmt score --json` prints, such as `{"sentences": 1000, "bleu": 38.2, ...}`.

    Raises:
        UserError: A file is missing, a metric is unknown, or the inputs differ in length.
    """
    if isinstance(metrics, str):
        metrics = metrics.split(",")
    scoring = ScoringSettings(
        paraphrases=str(paraphrases or ""), mlt=str(mlt or ""), metrics=tuple(metrics)
    )
    scoring.check()
    systems = {"hypotheses": hypotheses}
    if baseline is not None:
        systems["baseline"] = baseline
    outputs, reference_sets = read_scoring_inputs(systems, references)
    scorer = Scorer(reference_sets, language.lower())
    if baseline is None:
        return scorer.compute_all(outputs[0], scoring)

    system_output, baseline_output = outputs
    names = select_metrics(scoring.metrics)
    # Comparing first extracts the references' n-grams once for both systems.
    differences: dict[str, float | list[float]] = {}
    for name in names:
        comparison = scorer.compare(baseline_output, system_output, name)
        differences |= serialize_comparison(name, comparison)
    scores = scorer.compute_all(system_output, scoring)
    scores["baseline"] = {**scorer.compute_metrics(baseline_output, names), **differences}
    return scores


class Scorer:
    """Scores the raw translations of any number of systems on one test set.

    Statistics are cached per system, so scoring and then comparing extracts them once.
    """

    def __init__(self, references: Sequence[Sequence[str]], language: str) -> None:
        """Prepares a test set.

        Args:
            references: [num_references][num_sentences], the raw reference sets.
            language: The target language's tag.
        """
        self._sentence_count = len(references[0])
        self._references = [self._normalize_sentences(sentences) for sentences in references]
        self._tokenizer = ScoringTokenizer(language, self._references)
        self._metrics: dict[str, Metric] = {}
        self._statistics: dict[tuple[str, tuple[str, ...]], np.ndarray] = {}

    def compute_metrics(
        self, hypotheses: Sequence[str], names: Iterable[str] | None = None
    ) -> dict[str, float]:
        """Returns the score of each metric in `names`, or else of each default metric."""
        scores = {}
        for name in select_metrics() if names is None else names:
            totals = self._compute_statistics(name, [hypotheses]).sum(axis=0)
            scores[name] = round(float(self._get_metric(name).compute_score(totals)[0]), 4)
        return scores

    def compute_all(
        self, hypotheses: Sequence[str], scoring: ScoringSettings | None = None
    ) -> TextScores:
        """Computes the default metrics and those that `scoring` adds, with confidence intervals."""
        scoring = scoring or ScoringSettings()
        names = select_metrics(scoring.metrics)
        scores: dict[str, object] = {"sentences": self._sentence_count}
        scores |= self.compute_metrics(hypotheses, names)

        tokenizer = self._tokenizer
        tokenized, *references = (
            [tokenizer.tokenize(sentence) for sentence in sentences]
            for sentences in (self._normalize_sentences(hypotheses), *self._references)
        )
        scores |= compute_meteor(tokenized, references, tokenizer.language, scoring.paraphrases)
        if scoring.mlt:
            mlt_path = as_path(scoring.mlt)
            scores |= compute_lexical_accuracy(tokenized, references[0], mlt_path, tokenizer)

        scores["ci95"] = {name: self.compute_margin(name, hypotheses) for name in names}
        signatures = [self._get_metric(name).get_signature(len(references)) for name in names]
        scores["signature"] = " ".join(signature for signature in signatures if signature)
        return cast(TextScores, scores)

    def compare(
        self,
        baseline_hypotheses: Sequence[str],
        system_hypotheses: Sequence[str],
        name: str = "bleu_tokenized",
        *,
        groups: np.ndarray | None = None,
    ) -> Comparison:
        """Compares a system with a baseline on the metric `name`. See `compare_to_mean`."""
        return self.compare_to_mean([baseline_hypotheses], system_hypotheses, name, groups=groups)

    def compare_to_mean(
        self,
        baseline_runs: Sequence[Sequence[str]],
        system: Sequence[str],
        name: str = "bleu_tokenized",
        *,
        groups: np.ndarray | None = None,
    ) -> Comparison:
        """Compares the score of `system` with the mean score of `baseline_runs`.

        The null hypothesis is that, for each sentence, the outputs of the system and of all the
        runs are exchangeable.

        Args:
            baseline_runs: [num_runs][num_sentences], the baseline's translations.
            system: [num_sentences], the system's translations.
            name: The metric.
            groups: [num_sentences], a label for each sentence. Sentences with the same label, such
                as the captions of one image, are permuted and resampled as one unit.

        Returns:
            A comparison whose difference is the system's score minus the runs' mean score.
        """
        if not baseline_runs:
            raise ValueError("baseline_runs must contain at least one run")
        statistics = self._compute_statistics(name, [system, *baseline_runs])
        if groups is not None:
            statistics = significance.sum_by_group(statistics, groups)
        metric = self._get_metric(name)

        def compute_difference(totals: np.ndarray) -> np.ndarray:
            scores = metric.compute_score(totals)
            return (scores[..., :1] - scores[..., 1:]).mean(axis=-1)

        low, high = significance.compute_bootstrap_interval(statistics, compute_difference)
        return Comparison(
            difference=round(float(compute_difference(statistics.sum(axis=0))), 4),
            ci95=(round(low, 4), round(high, 4)),
            p_value=round(significance.compute_p_value(statistics, compute_difference), 4),
        )

    def _normalize_sentences(self, sentences: Sequence[str]) -> tuple[str, ...]:
        if len(sentences) != self._sentence_count:
            raise ValueError(f"{len(sentences)} sentences for {self._sentence_count} references")
        return tuple(map(normalize_text, sentences))

    def _get_metric(self, name: str) -> Metric:
        if name not in self._metrics:
            self._metrics[name] = get_metric_type(name)(self._tokenizer)
        return self._metrics[name]

    def compute_margin(self, name: str, hypotheses: Sequence[str]) -> float:
        """Returns half the width of the 95% bootstrap interval."""
        statistics = self._compute_statistics(name, [hypotheses])[:, 0]
        metric = self._get_metric(name)
        low, high = significance.compute_bootstrap_interval(statistics, metric.compute_score)
        return round((high - low) / 2, 4)

    def _compute_statistics(self, name: str, systems: Sequence[Sequence[str]]) -> np.ndarray:
        """Returns a metric's statistics, [num_sentences, num_systems, num_statistics]."""
        keys = [(name, self._normalize_sentences(system)) for system in systems]
        uncached = [key for key in dict.fromkeys(keys) if key not in self._statistics]
        if uncached:
            statistics = self._extract_statistics(name, [system for _, system in uncached])
            self._statistics.update(zip(uncached, statistics, strict=True))
        return np.stack([self._statistics[key] for key in keys], axis=1)

    def _extract_statistics(self, name: str, systems: Sequence[Sequence[str]]) -> np.ndarray:
        """Runs a metric on each sentence; returns [num_systems, num_sentences, num_statistics]."""
        metric = self._get_metric(name)
        by_sentence = []
        # One sentence at a time: the n-grams of 100,000 references take several gigabytes.
        for index, references in enumerate(zip(*self._references, strict=True)):
            prepared = metric.prepare_references(references)
            by_system = [metric.compute_statistics(system[index], prepared) for system in systems]
            by_sentence.append(np.array(by_system, np.float64))
        statistics = np.stack(by_sentence, axis=1)
        is_finite = np.isfinite(statistics).all(axis=(0, 2))
        if not is_finite.all():
            raise UserError(
                f"metric {name!r} returned None, NaN or infinity for sentence "
                f"{is_finite.argmin() + 1}"
            )
        return statistics
