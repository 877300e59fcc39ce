import gzip
import itertools
import json
import random
import tracemalloc

import pytest
import sacrebleu

from vgmt_jax.main import main
from vgmt_jax.metrics.differences import Comparison
from vgmt_jax.metrics.scores import Scorer

REFERENCES = ["Zwei Männer stehen auf der Straße, beide lächeln.", "Ein Hund läuft über das Gras."]


def compute_metrics(hypotheses, references, language):
    return Scorer([references], language).compute_metrics(hypotheses)


def drop_words(sentences, drop_probability, seed=0):
    rng = random.Random(seed)
    return [
        " ".join(word for word in sentence.split() if rng.random() > drop_probability)
        for sentence in sentences
    ]


def test_scorer_uses_sacrebleu_defaults():
    hypotheses = ["Zwei Männer stehen an der Straße, beide lachen.", ""]
    scores = Scorer([REFERENCES], "de").compute_all(hypotheses)
    assert scores["sentences"] == 2
    assert scores["bleu"] == round(sacrebleu.corpus_bleu(hypotheses, [REFERENCES]).score, 4)
    assert scores["chrf"] == round(sacrebleu.corpus_chrf(hypotheses, [REFERENCES]).score, 4)
    assert "tok:13a" in scores["signature"]


def test_bleu_variants_differ_in_case_and_accent_sensitivity():
    def list_perfect_scores(transform):
        scores = compute_metrics([transform(sentence) for sentence in REFERENCES], REFERENCES, "de")
        return [scores[key] == 100 for key in ("bleu", "bleu_tokenized", "bleu_unaccented")]

    assert list_perfect_scores(str) == [True, True, True]
    assert list_perfect_scores(str.lower) == [False, True, True]
    assert list_perfect_scores(lambda sentence: sentence.replace("ä", "a")) == [False, False, True]
    assert list_perfect_scores(lambda sentence: sentence.replace("ß", "ss")) == [
        False,
        False,
        False,
    ]


def test_scorer_gives_zero_for_empty_hypotheses():
    scores = compute_metrics(["", ""], REFERENCES, "de")
    assert scores["bleu"] == scores["chrf"] == scores["bleu_tokenized"] == 0


def test_scorer_matches_any_of_several_references():
    second_references = ["Auf der Straße lächeln zwei Männer.", "Über das Gras läuft ein Hund."]
    hypotheses = [REFERENCES[0], "Über das Gras läuft kein Hund."]
    expected = sacrebleu.corpus_bleu(hypotheses, [REFERENCES, second_references]).score
    scores = Scorer([REFERENCES, second_references], "de").compute_metrics(hypotheses)
    assert scores["bleu"] == round(expected, 4)


def test_scorer_interval_equals_sacrebleu_and_paired_test_detects_differences(corpus):
    references = (corpus / "train.de").read_text().splitlines()
    scorer, system = Scorer([references], "de"), drop_words(references, 0.1)
    expected = sacrebleu.BLEU().corpus_score(system, [references], n_bootstrap=1000)
    assert f"± {scorer.compute_all(system)['ci95']['bleu']:.2f})" in expected.format(width=2)
    assert scorer.compare(system, drop_words(references, 0.4)).p_value < 0.01
    assert scorer.compare(system, drop_words(references, 0.1, seed=1)).p_value > 0.05
    assert scorer.compare(system, system) == Comparison(0, (0, 0), 1)


@pytest.mark.parametrize(
    ("language", "raw", "tokenized"),
    [
        ("fr", "L'homme qu'on voit & l'eau.", "l&apos; homme qu&apos; on voit &amp; l&apos; eau ."),
        ("en", "The man's dog isn't here.", "the man &apos;s dog isn &apos;t here ."),
        (
            "de",
            "Er sagt „Hallo“ zu Tom's Hund.",
            "er sagt &quot; hallo &quot; zu tom &apos; s hund .",
        ),
    ],
)
def test_tokenized_bleu_is_equal_for_raw_and_tokenized_text(language, raw, tokenized):
    assert compute_metrics([tokenized], [raw], language)["bleu_tokenized"] == 100


@pytest.mark.slow
@pytest.mark.parametrize("language", ["de", "fr", "en"])
def test_tokenized_bleu_equals_bleu_on_multi30k_tokenized_files(real_data, language):
    task = real_data / "multi30k/data/task1"
    raw = gzip.decompress((task / f"raw/val.{language}.gz").read_bytes()).decode().splitlines()
    tokenized = (task / f"tok/val.lc.norm.tok.{language}").read_text().splitlines()
    order = [i if i % 2 else random.Random(i).randrange(len(raw)) for i in range(len(raw))]
    expected = sacrebleu.corpus_bleu([tokenized[i] for i in order], [tokenized], tokenize="none")
    for hypotheses, references in itertools.product((raw, tokenized), repeat=2):
        actual = compute_metrics([hypotheses[i] for i in order], references, language)[
            "bleu_tokenized"
        ]
        assert actual == pytest.approx(expected.score, abs=0.1)


def test_scorer_memory_grows_by_under_4_kb_per_sentence():
    def measure_peak_bytes(count):
        references = [f"{REFERENCES[0]} {index}" for index in range(count)]
        tracemalloc.start()
        try:
            Scorer([references], "de").compute_all(references)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Warm up, so that imports and compiled patterns are not counted.
    Scorer([REFERENCES], "de").compute_all(REFERENCES)
    assert (measure_peak_bytes(200) - measure_peak_bytes(50)) / 150 < 4000


def test_score_command_reports_signed_differences_with_intervals(corpus, tmp_path, capsys):
    references = (corpus / "train.de").read_text().splitlines()
    for name, drop_probability in (("system", 0.4), ("baseline", 0.1)):
        (tmp_path / name).write_text("\n".join(drop_words(references, drop_probability)) + "\n")
    command = ["score", f"--hypotheses={tmp_path}/system", f"--baseline={tmp_path}/baseline"]
    command += [f"--references={corpus}/train.de", "--language=de"]
    assert main([*command, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    baseline = scores["baseline"]
    for name in ("bleu", "chrf", "bleu_tokenized", "bleu_unaccented"):
        difference = baseline[f"{name}_difference"]
        low, high = baseline[f"{name}_difference_ci95"]
        assert difference == pytest.approx(scores[name] - baseline[name], abs=2e-4)
        assert low < difference < high < 0
        assert baseline[f"{name}_p_value"] < 0.01
    assert main(command) == 0
    assert f"bleu_unaccented_difference_ci95 [{low:+.2f}, {high:+.2f}]" in capsys.readouterr().out
