"""The report's tables of scores: by split, paired tests, seeds, overlap and example sentences."""

import collections
import statistics
from collections.abc import Iterable, Sequence

import numpy as np
from sacrebleu.metrics import CHRF

from vgmt_jax.analysis.verdict import SCORE_SIGNIFICANCE_LEVEL
from vgmt_jax.evaluation.results import Overlap
from vgmt_jax.metrics.differences import Comparison
from vgmt_jax.metrics.selection import get_metric_title, get_metric_type
from vgmt_jax.registry import METRICS
from vgmt_jax.report.published import get_published_scores
from vgmt_jax.report.run_scores import UNREGISTERED_METRIC_TITLES, RunScores, SplitComparison
from vgmt_jax.report.runs import Run
from vgmt_jax.report.table import Number, Row, Table, make_comparison_cells

_MAIN_METRIC = "bleu_tokenized"
_STANDARD_METRICS = (_MAIN_METRIC, "bleu_unaccented", "bleu", "chrf")
_NUM_EXAMPLES = 2  # of each sign, in a table of example sentences
_OVERLAP_NOTE = "Lines that are also in the training data inflate the scores on their split."


def make_score_table(split: SplitComparison) -> Table:
    """Lists each run's metrics and its BLEU difference from the baseline, then published scores."""
    names = _list_metrics(split.entries)
    rows = []
    for run, stored, metrics in split.entries:
        row: Row = {
            "Run": run.name,
            "Sentences": stored["sentences"],
            "With image": stored.get("with_picture"),
            **_make_overlap_cells(stored.get("train_overlap")),
        }
        for name in names:
            cell = None
            if name in metrics:
                cell = Number(*metrics[name], digits=_choose_digits(name, split.entries))
            row[_get_heading(name)] = cell
        comparison = _compare_to_baseline(split, run, _MAIN_METRIC)
        rows.append(row | make_comparison_cells(comparison, "BLEU difference", "p"))
    published_rows = _make_published_rows(split)
    note = _make_score_note(split, rows, has_published=bool(published_rows))
    return Table.from_rows(_get_split_title(split), note, rows, published_rows)


def make_paired_test_table(split: SplitComparison) -> Table:
    """Tests each run against the baseline on each registered metric beyond the standard four."""
    names = [
        name
        for name in _list_metrics(split.entries)
        if name not in _STANDARD_METRICS and name in METRICS.list_names()
    ]
    rows: list[Row] = []
    for run, _, _ in split.entries:
        for name in names:
            comparison = _compare_to_baseline(split, run, name)
            if comparison is None:
                continue
            digits = _choose_digits(name, split.entries)
            rows.append(
                {
                    "Run": run.name,
                    "Metric": _get_heading(name),
                    **make_comparison_cells(comparison, "Difference", "p", digits),
                    "Result": _describe_outcome(comparison, name),
                }
            )
    note = (
        f"The difference is the run's score minus that of {split.entries[0].run.name}, with its "
        "95% interval; p is a two-sided paired randomization test. A result is significant if "
        f"p < {SCORE_SIGNIFICANCE_LEVEL}, with no correction for the number of tests."
    )
    return Table.from_rows(f"Paired tests on {_get_split_title(split)}", note, rows)


def make_seed_table(splits: Sequence[SplitComparison]) -> Table:
    """Averages the scores of runs that differ only in their seed."""
    groups = collections.defaultdict(list)
    for split in splits:
        for entry in split.entries:
            if split.split_name in entry.run.results:
                groups[entry.run.seed_group, split.split_name].append(entry)
    rows = []
    for (_, split_name), entries in groups.items():
        if len(entries) < 2:
            continue
        row: Row = {"Runs": ", ".join(entry.run.name for entry in entries), "Split": split_name}
        for name in _list_metrics(entries):
            if all(name in entry.metrics for entry in entries):
                values = [entry.metrics[name].value for entry in entries]
                digits = 1 + _choose_digits(name, entries)
                mean, deviation = statistics.mean(values), statistics.stdev(values)
                row[_get_heading(name)] = Number(mean, deviation, digits)
        rows.append(row)
    note = "Mean ± standard deviation of runs that differ only in seed."
    return Table.from_rows("Over seeds", note, rows)


def make_overlap_table(runs: Sequence[Run]) -> Table:
    """Lists the overlap of every split, including those with no score table, such as `val`."""
    rows: list[Row] = []
    for run in runs:
        overlaps = run.findings.train_overlap | {
            name: scores["train_overlap"]
            for name, scores in run.results.items()
            if "train_overlap" in scores
        }
        for name, overlap in overlaps.items():
            rows.append({"Run": run.name, "Split": name, **_make_overlap_cells(overlap)})
    return Table.from_rows("Overlap with the training data", _OVERLAP_NOTE, rows)


def make_example_table(run: Run, baseline: Run) -> Table:
    """Lists the sentences on which `run` gains and loses the most chrF against `baseline`."""
    title, split_name = f"{run.name} against {baseline.name}", baseline.analysis.split
    if not run.has_same_sentences(baseline, split_name):
        return Table.from_rows(title, "", [])
    sources, references, translations = run.texts[split_name]
    baseline_translations = baseline.texts[split_name].translations
    baseline_scores = _compute_sentence_chrf(baseline_translations, references)
    differences = _compute_sentence_chrf(translations, references) - baseline_scores
    order = np.argsort(-differences, kind="stable").tolist()
    rows: list[Row] = [
        {
            "Source": sources[index],
            "Reference": references[index],
            f"By {baseline.name}": baseline_translations[index],
            f"By {run.name}": translations[index],
            "chrF difference": float(differences[index]),
        }
        for index in dict.fromkeys(order[:_NUM_EXAMPLES] + order[-_NUM_EXAMPLES:])
        if differences[index]
    ]
    return Table.from_rows(title, "", rows)


def _compute_sentence_chrf(translations: Sequence[str], references: Sequence[str]) -> np.ndarray:
    chrf = CHRF()
    pairs = zip(translations, references, strict=True)
    return np.array([chrf.sentence_score(text, [reference]).score for text, reference in pairs])


def _list_metrics(entries: Iterable[RunScores]) -> list[str]:
    """Returns the entries' metrics in column order."""
    names = {name for entry in entries for name in entry.metrics}
    leading = [name for name in (*_STANDARD_METRICS, *UNREGISTERED_METRIC_TITLES) if name in names]
    return leading + sorted(names.difference(leading))


def _get_heading(metric: str) -> str:
    if metric in UNREGISTERED_METRIC_TITLES:
        return UNREGISTERED_METRIC_TITLES[metric]
    title, registered_names = get_metric_title(metric), METRICS.list_names()
    if metric not in registered_names:
        return title
    # Rows are keyed by heading, so two metrics with one title would share a column.
    other_titles = {get_metric_title(name) for name in registered_names if name != metric}
    if title in other_titles or title in UNREGISTERED_METRIC_TITLES.values():
        title = f"{title} ({metric})"
    return title if get_metric_type(metric).higher_is_better else f"{title} ↓"


def _choose_digits(metric: str, entries: Iterable[RunScores]) -> int:
    """Returns the number of decimals: more for a plugin's metric that is not a percentage."""
    if metric in _STANDARD_METRICS or metric in UNREGISTERED_METRIC_TITLES:
        return 1
    largest = max(abs(entry.metrics[metric].value) for entry in entries if metric in entry.metrics)
    return 1 if largest >= 10 else 3


def _get_split_title(split: SplitComparison) -> str:
    source, target = split.entries[0].run.languages
    return f"{split.split_name}, {source} → {target}"


def _compare_to_baseline(split: SplitComparison, run: Run, metric: str) -> Comparison | None:
    """Returns None for the baseline itself, and for a run that translated other sentences."""
    baseline, split_name = split.entries[0].run, split.split_name
    if run is baseline or not run.has_same_sentences(baseline, split_name):
        return None
    assert split.scorer is not None
    return split.scorer.compare(
        baseline.texts[split_name].translations, run.texts[split_name].translations, metric
    )


def _describe_outcome(comparison: Comparison, metric: str) -> str:
    if comparison.p_value >= SCORE_SIGNIFICANCE_LEVEL:
        return "not significant"
    is_higher = comparison.difference > 0
    return "better" if is_higher == get_metric_type(metric).higher_is_better else "worse"


def _make_published_rows(split: SplitComparison) -> list[Row]:
    baseline, stored, _ = split.entries[0]
    if baseline.is_degraded:
        return []
    rows: list[Row] = []
    for score in get_published_scores(split.split_name, stored["sentences"], baseline.languages):
        published_digits = len(str(score.value).partition(".")[2])
        cell = Number(score.value, digits=published_digits)
        rows.append({"Run": score.system, _get_heading(score.metric): cell})
    return rows


def _make_score_note(split: SplitComparison, rows: Sequence[Row], *, has_published: bool) -> str:
    stored_scores = [entry.stored for entry in split.entries]
    names = _list_metrics(split.entries)
    notes = []
    if any("ci95" in scores for scores in stored_scores):
        notes.append("± is half of a 95% bootstrap interval.")
    if any(_get_heading(name).endswith("↓") for name in names):
        notes.append("↓ marks a metric for which lower is better.")
    if any(row["p"] for row in rows):
        notes.append(
            f"The difference is in tokenized BLEU from {split.entries[0].run.name}, with its 95% "
            "interval; p is a two-sided paired randomization test."
        )
    unloaded = set(names).difference(METRICS.list_names(), UNREGISTERED_METRIC_TITLES)
    if unloaded:
        notes.append(f"A paired test of {', '.join(sorted(unloaded))} needs --plugin.")
    if any("train_overlap" in scores for scores in stored_scores):
        notes.append(_OVERLAP_NOTE)
    modules = {scores["meteor_modules"] for scores in stored_scores if "meteor" in scores}
    if modules:
        notes.append(f"METEOR 1.5 uses the modules: {'; '.join(sorted(modules))}.")
    if has_published:
        notes.append(
            "Gray rows are published; the VTLM thesis pre-trains on 3.1 million more pairs."
        )
    return " ".join(notes)


def _make_overlap_cells(overlap: Overlap | None) -> Row:
    return {
        "Pairs in training": overlap["pairs"] if overlap else None,
        "Sources in training": overlap["sources"] if overlap else None,
        "Targets in training": overlap["targets"] if overlap else None,
    }
