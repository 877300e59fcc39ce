import pytest

from vgmt_jax.data.corpus import Corpus
from vgmt_jax.errors import UserError
from vgmt_jax.metrics.scores import Scorer
from vgmt_jax.metrics.settings import ScoringSettings

MLT_ENTRIES = """water | eau | in the water . | dans l&apos; eau . | 1.jpg
hat | chapeau | a white hat . | un chapeau blanc . | 2.jpg
white | blanc | a white hat . | un chapeau blanc . | 2.jpg
"""


def test_lexical_accuracy_counts_only_tokens_of_the_matching_hypothesis(tmp_path):
    (tmp_path / "words.txt").write_text(MLT_ENTRIES)
    scoring = ScoringSettings(mlt=str(tmp_path / "words.txt"))
    scorer = Scorer([["Un chapeau blanc.", "Rien.", "Dans l'eau."]], "fr")
    scores = scorer.compute_all(["Un Chapeau, blanche.", "blanc", "Sous l'eau."], scoring)
    assert (scores["mlt_words"], scores["mlt_accuracy"]) == (3, pytest.approx(200 / 3, abs=1e-3))
    with pytest.raises(UserError, match="line 2: the reference is not in this test set"):
        Scorer([["Dans l'eau."]], "fr").compute_all([""], scoring)


@pytest.mark.slow
@pytest.mark.parametrize("language", ["de", "fr"])
def test_lexical_accuracy_is_100_for_multi30k_references(real_data, language):
    corpus = Corpus(real_data / "multi30k", "en", language)
    scoring = ScoringSettings(mlt=str(real_data / "mlt"))
    for name in corpus.list_test_names():
        references = corpus.read(name, None, "error").target
        scores = Scorer([references], language).compute_all(references, scoring)
        assert scores["mlt_accuracy"] == 100


@pytest.mark.parametrize("tag", ["ja", "jpn_Jpan"])
def test_lexical_accuracy_finds_words_in_unsegmented_text(tmp_path, tag):
    (tmp_path / "enja_test.txt").write_text(
        "hat | 帽子 | a white hat . | 白い帽子です。 | 1.jpg\n"
        "white | 白い | a white hat . | 白い帽子です。 | 1.jpg\n"
    )
    scorer, scoring = Scorer([["白い帽子です。"]], tag), ScoringSettings(mlt=str(tmp_path))
    assert scorer.compute_all(["白い帽子です。"], scoring)["mlt_accuracy"] == 100
    assert scorer.compute_all(["白の赤い帽子です。"], scoring)["mlt_accuracy"] == 50


def test_lexical_accuracy_distinguishes_references_by_their_vowel_signs(tmp_path):
    references = ["लड़का आया", "लड़की आयी"]
    (tmp_path / "words.txt").write_text(f"child | लड़की | a child came | {references[1]} | 1.jpg\n")
    scoring = ScoringSettings(mlt=str(tmp_path / "words.txt"))
    assert Scorer([references], "hi").compute_all(references, scoring)["mlt_accuracy"] == 100
