import pytest

from vgmt_jax.analysis.degeneracy import find_degenerate_predictions, find_degenerate_translations
from vgmt_jax.analysis.probes import Probe, ProbeScores
from vgmt_jax.data.corpus import Corpus


@pytest.mark.parametrize(
    ("translate", "bleu", "expected"),
    [
        (lambda reference: ".", 20, "12 of 12 translations are empty"),
        (lambda reference: reference[:-1] + " und ein Hund" * 8, 20, "repeat themselves"),
        (lambda reference: "男の人が" * 9, 20, "repeat themselves"),
        (lambda reference: reference.split()[0] + " Mann steht dort.", 20, "near-constant"),
        (lambda reference: reference[::-1], 0.4, "BLEU is 0.4"),
    ],
)
def test_find_degenerate_translations_names_the_cause(corpus, translate, bleu, expected):
    split = Corpus(corpus, "en", "de").read("test", None, "error")
    assert expected in find_degenerate_translations([*map(translate, split.target)], split, bleu)
    assert find_degenerate_translations(split.target, split, 100) is None


def test_find_degenerate_predictions_requires_more_than_a_constant_prediction():
    def make_probe(majority_accuracy):
        true = ProbeScores(accuracy=9.0, perplexity=80.0)
        return Probe(num_tokens=100, majority_accuracy=majority_accuracy, true=true)

    assert "constant" in find_degenerate_predictions(make_probe(9.0))
    assert find_degenerate_predictions(make_probe(5.0)) is None
