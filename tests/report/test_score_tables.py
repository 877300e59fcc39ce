"""Optional and plugin metrics in the report, on runs built from given translations."""

import json
import statistics

import pytest
import sacrebleu

from vgmt_jax.analysis.records import Analysis, Findings
from vgmt_jax.analysis.request import AnalysisRequest
from vgmt_jax.metrics.base import Metric
from vgmt_jax.metrics.scores import compute_scores
from vgmt_jax.registry import METRICS
from vgmt_jax.report import score_tables
from vgmt_jax.report.run_scores import collect_scores
from vgmt_jax.report.runs import Run, SplitText

REFERENCES = [f"Ein Hund rennt {count} Meter über das Gras." for count in range(12)]
GOOD = [reference.replace("Gras", "Feld") for reference in REFERENCES[:3]] + REFERENCES[3:]
BAD = [reference.replace("Ein Hund rennt", "Eine Katze") for reference in REFERENCES]


class SentenceErrorRate(Metric):
    title = "Sentence errors"
    higher_is_better = False

    def score_sentence(self, hypothesis, references):
        return 0.0 if hypothesis in references else 100.0


@pytest.fixture
def plugin(monkeypatch):
    """Registers the metric `errors` until `plugin.undo()` or the end of the test."""
    METRICS.list_names()
    with monkeypatch.context() as patch:
        patch.setitem(METRICS._classes, "errors", SentenceErrorRate)
        yield patch


def make_run(name, translations, metrics=()):
    scores = compute_scores(translations, REFERENCES, "de", metrics=metrics)
    analysis = Analysis(
        weights_checksum="",
        request=AnalysisRequest(data="corpus"),
        split="test",
        verdict="",
        reason="",
        findings=Findings(scores=scores),
        not_run={},
    )
    return Run(
        name=name,
        system="nmt",
        languages=("en", "de"),
        seed_group="nmt",
        is_degraded=False,
        steps=1,
        validation_bleu={},
        results={"test": scores},
        texts={"test": SplitText(["source"] * len(REFERENCES), REFERENCES, translations)},
        analysis=analysis,
        pretrained_analysis=None,
    )


def read_rows(table):
    return json.loads(table.to_json())["rows"]


def test_score_tables_compute_metric_that_is_requested_or_in_another_run():
    runs = [make_run("bad", BAD), make_run("good", GOOD, ["ter"])]
    (split,) = collect_scores(runs, ["chrf++"])
    rows = read_rows(score_tables.make_score_table(split))
    tests = {row["Metric"]: row for row in read_rows(score_tables.make_paired_test_table(split))}
    (seed_row,) = read_rows(score_tables.make_seed_table([split]))
    for heading, metric in {
        "TER ↓": sacrebleu.TER(),
        "chrF++": sacrebleu.CHRF(word_order=2),
    }.items():
        expected = [metric.corpus_score(text, [REFERENCES]).score for text in (BAD, GOOD)]
        assert [row[heading]["value"] for row in rows] == pytest.approx(expected, abs=1e-3)
        assert rows[1][heading]["spread"] > 0
        difference = tests[heading]["Difference"]["value"]
        assert difference == pytest.approx(expected[1] - expected[0], abs=1e-3)
        assert tests[heading]["Result"] == "better"
        expected_cell = {"value": statistics.mean(expected), "spread": statistics.stdev(expected)}
        assert seed_row[heading] == pytest.approx(expected_cell, abs=1e-3)


def test_paired_test_table_follows_direction_of_plugin_metric(plugin):
    runs = [make_run("good", GOOD), make_run("bad", BAD), make_run("same", GOOD)]
    (split,) = collect_scores(runs)
    rows = read_rows(score_tables.make_paired_test_table(split))
    assert [(row["Metric"], row["Difference"]["value"], row["Result"]) for row in rows] == [
        ("Sentence errors ↓", 75, "worse"),
        ("Sentence errors ↓", 0, "not significant"),
    ]


def test_score_table_shows_metric_of_unloaded_plugin_without_test(plugin):
    runs = [make_run("good", GOOD), make_run("bad", BAD)]
    plugin.undo()
    (split,) = collect_scores(runs)
    table = score_tables.make_score_table(split)
    assert [row["errors"]["value"] for row in read_rows(table)] == [25, 100]
    assert "errors needs --plugin" in table.note
    assert not score_tables.make_paired_test_table(split).rows
    assert read_rows(score_tables.make_seed_table([split]))[0]["errors"]["value"] == 62.5
