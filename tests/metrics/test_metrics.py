import typing

import numpy as np
import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st

from vgmt_jax.errors import UserError
from vgmt_jax.evaluation.results import SplitScores
from vgmt_jax.metrics.base import Metric
from vgmt_jax.metrics.bleu import Bleu
from vgmt_jax.metrics.results import TextScores
from vgmt_jax.metrics.scores import Scorer, compute_scores
from vgmt_jax.metrics.selection import (
    RESERVED_KEYS,
    get_metric_title,
    get_metric_type,
    select_metrics,
)
from vgmt_jax.metrics.settings import ScoringSettings
from vgmt_jax.metrics.tokenization import ScoringTokenizer
from vgmt_jax.registry import METRICS, register_metric

SENTENCES = st.lists(st.sampled_from(["a", "A", "b", "cd", "e."]), max_size=7).map(" ".join)
DEFAULT_METRICS = ["bleu", "chrf", "bleu_tokenized", "bleu_unaccented"]
SACREBLEU_METRICS = {
    "bleu": sacrebleu.BLEU(),
    "chrf": sacrebleu.CHRF(),
    "chrf++": sacrebleu.CHRF(word_order=2),
    "ter": sacrebleu.TER(),
}


@pytest.fixture
def temporary_registry(monkeypatch):
    """Undoes the test's registrations."""
    METRICS.list_names()
    monkeypatch.setattr(METRICS, "_classes", dict(METRICS._classes))


@settings(max_examples=150)
@given(st.lists(st.tuples(SENTENCES, SENTENCES, SENTENCES), min_size=1, max_size=3))
def test_vectorized_scores_equal_sacrebleu(examples):
    hypotheses, *references = zip(*examples, strict=True)
    tokenizer = ScoringTokenizer("de", references)
    for name, sacrebleu_metric in SACREBLEU_METRICS.items():
        metric = get_metric_type(name)(tokenizer)
        statistics = [
            metric.compute_statistics(example[0], metric.prepare_references(example[1:]))
            for example in examples
        ]
        expected = sacrebleu_metric.corpus_score(hypotheses, references).score
        assert metric.compute_score(np.sum(statistics, axis=0)) == pytest.approx(expected, abs=1e-9)


def test_requested_metrics_follow_the_defaults_with_intervals_and_signatures():
    hypotheses, references = ["Ein Hund rennt."], ["Ein Hund läuft."]
    assert list(compute_scores(hypotheses, references, "de")["ci95"]) == DEFAULT_METRICS
    scores = compute_scores(hypotheses, references, "de", metrics=["ter", "chrf++", "bleu"])
    expected = [*DEFAULT_METRICS, "chrf++", "ter"]
    assert list(scores) == ["sentences", *expected, "ci95", "signature"]
    assert list(scores["ci95"]) == expected
    for name in ("chrf++", "ter"):
        sacrebleu_metric = SACREBLEU_METRICS[name]
        score = sacrebleu_metric.corpus_score(hypotheses, [references])
        assert scores[name] == round(score.score, 4)
        assert f"{score.name}|{sacrebleu_metric.get_signature()}" in scores["signature"].split()


def test_ter_counts_characters_in_unsegmented_text():
    scores = compute_scores(["一个男人在散步"], ["一个男人在跑步"], "zh", metrics=["ter"])
    assert scores["ter"] == round(100 / 7, 4)
    assert scores["signature"].endswith("|split:char")


def test_plugin_metric_gets_an_interval_and_paired_test_from_one_extraction(temporary_registry):
    extracted = []

    @register_metric("exact_match")
    class ExactMatch(Metric):
        def score_sentence(self, hypothesis, references):
            extracted.append(hypothesis)
            return 100.0 if hypothesis in references else 0.0

    system, baseline = ["a"] * 50 + ["b"] * 50, ["a"] * 45 + ["b"] * 55
    scores = compute_scores(system, ["a"] * 100, "de", baseline=baseline)
    assert scores["exact_match"] == 50
    assert scores["ci95"]["exact_match"] == pytest.approx(1.96 * 5, abs=1)  # binomial
    comparison = scores["baseline"]
    assert (comparison["exact_match"], comparison["exact_match_difference"]) == (45, 5)
    # The quantiles of Binomial(100, 0.05), and the sign test.
    assert comparison["exact_match_difference_ci95"] == pytest.approx([1, 10], abs=1)
    assert comparison["exact_match_p_value"] == pytest.approx(2 / 2**5, abs=0.01)
    assert len(extracted) == 200


@pytest.mark.parametrize("value", [None, float("nan"), float("inf")])
def test_scorer_rejects_a_non_finite_sentence_score(temporary_registry, value):
    @register_metric("ratio")
    class Ratio(Metric):
        def score_sentence(self, hypothesis, references):
            return 1.0 if hypothesis else value

    with pytest.raises(UserError, match=r"metric 'ratio' returned .* for sentence 2"):
        Scorer([["a", "b"]], "de").compute_metrics(["a", ""])


@pytest.mark.parametrize("name", ["sentences", "meteor", "bleu_p_value"])
def test_select_metrics_rejects_a_name_that_is_a_results_key(temporary_registry, name):
    register_metric(name)(Bleu)
    with pytest.raises(UserError, match=f"metric '{name}' .* reserved"):
        select_metrics()


def test_reserved_keys_cover_the_result_types():
    keys = typing.get_type_hints(SplitScores) | typing.get_type_hints(TextScores)
    assert keys.keys() - set(METRICS.list_names()) <= RESERVED_KEYS


def test_get_metric_title_falls_back_to_the_name(temporary_registry):
    @register_metric("my_bleu")
    class MyBleu(Bleu):
        pass

    titles = [get_metric_title(name) for name in ("ter", "my_bleu", "not_loaded")]
    assert titles == ["TER", "my_bleu", "not_loaded"]


def test_scoring_settings_check_rejects_unknown_metrics_and_missing_files(tmp_path):
    scoring = ScoringSettings(mlt=str(tmp_path), metrics=("ter",))
    scoring.check()
    assert scoring.list_paths() == [str(tmp_path)]
    with pytest.raises(UserError, match=r"unknown metric 'tre'; choose one of .*ter"):
        ScoringSettings(metrics=("tre",)).check()
    with pytest.raises(UserError, match=r"absent: no such file or directory, for scoring\.commute"):
        ScoringSettings(commute=str(tmp_path / "absent")).check()
