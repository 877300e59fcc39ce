"""Collects each run's scores on each split, with the same metrics for all runs."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from vgmt_jax.evaluation.data import CONTRASTIVE_SPLIT_NAME
from vgmt_jax.evaluation.results import Results, SplitScores
from vgmt_jax.metrics.scores import Scorer
from vgmt_jax.registry import METRICS
from vgmt_jax.report.runs import Run


class MetricValue(NamedTuple):
    """A score, and half the width of its 95% bootstrap interval if it has one."""

    value: float
    margin: float | None


class RunScores(NamedTuple):
    """One run's scores on one split.

    Attributes:
        stored: The scores of `results.json` and the analysis, with their counts.
        metrics: The value of each metric, stored or computed from the run's translations.
    """

    run: Run
    stored: SplitScores
    metrics: dict[str, MetricValue]


class SplitComparison(NamedTuple):
    """The runs that were scored on one split in one direction. The first is the baseline.

    Attributes:
        scorer: For the baseline's references; None if its translations are not stored.
    """

    split_name: str
    entries: list[RunScores]
    scorer: Scorer | None


# These are not registered metrics, and have no interval and no paired test.
UNREGISTERED_METRIC_TITLES = {
    "meteor": "METEOR",
    "mlt_accuracy": "MLT",
    "contrastive_accuracy": "Contrastive",
}


def collect_scores(runs: Sequence[Run], metrics: Iterable[str] = ()) -> list[SplitComparison]:
    """Groups the runs' scores by split and languages.

    Args:
        runs: The runs, the baseline first.
        metrics: Registered metrics to compute from the stored translations. So is any registered
            metric that only some of a split's runs have.
    """
    groups = collections.defaultdict(list)
    for run in runs:
        for split_name, scores in _merge_results(run).items():
            if scores["sentences"]:
                entry = RunScores(run, scores, _get_metric_values(scores))
                groups[split_name, run.languages].append(entry)
    return [
        _complete_metrics(split_name, entries, set(metrics))
        for (split_name, _), entries in groups.items()
    ]


def _merge_results(run: Run) -> Results:
    """Returns the run's results, with any score that only its analysis had the files for."""
    results, findings, split_name = dict(run.results), run.findings, run.analysis.split
    if findings.scores and not run.is_degraded:
        stored = results.get(split_name, findings.scores)
        if stored["sentences"] == findings.scores["sentences"]:
            margins = findings.scores.get("ci95", {}) | stored.get("ci95", {})
            results[split_name] = findings.scores | stored | {"ci95": margins}
    if findings.contrastive:
        stored = results.get(CONTRASTIVE_SPLIT_NAME, {})
        results[CONTRASTIVE_SPLIT_NAME] = stored | findings.contrastive
    # Older results have no overlap. The analysis counts it without skipping any sentence.
    for name, overlap in findings.train_overlap.items():
        if name in results and not results[name].get("skipped"):
            results[name] = SplitScores(train_overlap=overlap) | results[name]
    return results


def _get_metric_values(scores: SplitScores) -> dict[str, MetricValue]:
    """The keys of `ci95` name the metrics, including those of plugins that are not loaded."""
    margins = scores.get("ci95", {})
    values = cast(Mapping[str, Any], scores)
    return {
        name: MetricValue(values[name], margins.get(name))
        for name in (*margins, *UNREGISTERED_METRIC_TITLES)
        if name in values
    }


def _complete_metrics(
    split_name: str, entries: list[RunScores], requested: set[str]
) -> SplitComparison:
    """Adds to each entry the registered metrics that are requested, or that another entry has."""
    stored_names = {name for entry in entries for name in entry.metrics}
    names = sorted(requested | stored_names.intersection(METRICS.list_names()))
    baseline = entries[0].run
    baseline_scorer = _build_scorer(baseline, split_name)
    for run, _, metrics in entries:
        missing_names = [name for name in names if name not in metrics]
        if not missing_names:
            continue
        scorer = baseline_scorer  # shared, since it caches the statistics for the paired tests
        if not run.has_same_sentences(baseline, split_name):
            scorer = _build_scorer(run, split_name)
        if scorer is None:
            continue
        translations = run.texts[split_name].translations
        for name, value in scorer.compute_metrics(translations, missing_names).items():
            metrics[name] = MetricValue(value, scorer.compute_margin(name, translations))
    return SplitComparison(split_name, entries, baseline_scorer)


def _build_scorer(run: Run, split_name: str) -> Scorer | None:
    if split_name not in run.texts:
        return None
    return Scorer([run.texts[split_name].references], run.languages[1])
