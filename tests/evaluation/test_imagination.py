from pathlib import Path

import numpy as np

from vgmt_jax import Translator
from vgmt_jax.data.corpus import Corpus
from vgmt_jax.evaluation.imagination import compute_ranks, evaluate_imagination


def test_compute_ranks_counts_ties_against_the_label():
    similarities = np.array([[0.9, 0.5, 0.1], [0.9, 0.5, 0.1], [0.0, 0.0, 0.0]])
    assert compute_ranks(similarities, np.array([0, 2, 0])).tolist() == [1, 3, 3]


def test_evaluate_imagination_keeps_precision_and_search(monkeypatch):
    fixtures, settings = Path(__file__).parents[1] / "fixtures/v1", []

    def record_settings(translator, split, *, warn):
        settings.append((translator.precision, translator.search.beam))
        return split.target

    monkeypatch.setattr(Translator, "translate_split", record_settings)
    split = Corpus(fixtures / "corpus", "en", "de").read("test", None, "error")
    translator = Translator.load(fixtures / "imagit", beam=3, precision="bfloat16")
    evaluate_imagination(translator, split, split.target, np.ones((len(split), 1, 1)))
    assert settings == [("bfloat16", 3)]
