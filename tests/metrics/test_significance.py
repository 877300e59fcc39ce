import itertools

import numpy as np
import pytest
import sacrebleu

from vgmt_jax.metrics import significance
from vgmt_jax.metrics.scores import Scorer


def create_references(count, rng):
    return [" ".join(rng.choice(list("abcdefghijkl"), 9)) for _ in range(count)]


def drop_words(sentences, drop_probability, rng):
    return [
        " ".join(word for word in sentence.split() if rng.random() > drop_probability)
        for sentence in sentences
    ]


@pytest.mark.parametrize(("system_count", "sentence_count"), [(2, 7), (3, 4)])
def test_p_value_equals_exhaustive_enumeration(system_count, sentence_count):
    rng = np.random.default_rng(0)
    references = create_references(sentence_count, rng)
    systems = [drop_words(references, p, rng) for p in (0.1, 0.25, 0.3)[:system_count]]
    bleu = sacrebleu.BLEU(references=[references])

    def compute_difference(shifts):
        scores = [
            bleu.corpus_score(
                [systems[(system + shift) % system_count][i] for i, shift in enumerate(shifts)],
                None,
            ).score
            for system in range(system_count)
        ]
        return scores[0] - np.mean(scores[1:])

    assignments = itertools.product(range(system_count), repeat=sentence_count)
    differences = np.array([compute_difference(shifts) for shifts in assignments])
    expected = np.mean(np.abs(differences) >= abs(differences[0]) - 1e-9)
    comparison = Scorer([references], "de").compare_to_mean(systems[1:], systems[0], "bleu")
    assert comparison.difference == round(differences[0], 4)
    assert comparison.p_value == pytest.approx(expected, abs=4 * np.sqrt(expected / 9999))


@pytest.mark.parametrize("system_count", [2, 4])
def test_p_values_are_uniform_under_the_null(system_count, monkeypatch):
    monkeypatch.setattr(significance, "RANDOMIZATION_TRIALS", 399)
    monkeypatch.setattr(significance, "BOOTSTRAP_SAMPLES", 1)
    rng = np.random.default_rng(0)
    references = create_references(20, rng)
    outputs = np.array([drop_words(references, 0.1 * (1 + i), rng) for i in range(4)])
    scorer, p_values = Scorer([references], "de"), []
    for _ in range(500):
        system, *runs = rng.permuted(outputs, axis=0)[:system_count].tolist()
        p_values.append(scorer.compare_to_mean(runs, system).p_value)
    for level in (0.05, 0.25, 0.5, 0.75):
        standard_error = np.sqrt(level * (1 - level) / len(p_values))
        assert np.mean(np.array(p_values) <= level) == pytest.approx(level, abs=3 * standard_error)


def test_p_value_counts_sentences_of_every_chunk(monkeypatch):
    monkeypatch.setattr(significance, "_CHUNK_ELEMENTS", 3 * significance.RANDOMIZATION_TRIALS)
    wins = np.array([[[1.0], [0.0]]] * 8 + [[[0.0], [1.0]]] * 2)
    p_value = significance.compute_p_value(wins, lambda sums: sums[..., 0, 0] - sums[..., 1, 0])
    assert p_value == pytest.approx(2 * (1 + 10 + 45) / 2**10, abs=0.01)  # the sign test


def test_compare_is_antisymmetric():
    rng = np.random.default_rng(0)
    references = create_references(30, rng)
    first, second = (drop_words(references, p, rng) for p in (0.15, 0.2))
    scorer = Scorer([references], "de")
    forward, backward = scorer.compare(first, second), scorer.compare(second, first)
    assert forward.difference == -backward.difference != 0
    assert forward.ci95 == (-backward.ci95[1], -backward.ci95[0])
    assert forward.p_value == backward.p_value


def test_compare_gains_no_evidence_from_copies_within_a_group():
    rng = np.random.default_rng(0)
    references = create_references(30, rng)
    first, second = (drop_words(references, p, rng) for p in (0.15, 0.2))
    expected = Scorer([references], "de").compare(first, second)
    scorer, groups = Scorer([references * 5], "de"), np.tile(np.arange(30) * 7, 5)
    assert scorer.compare(first * 5, second * 5, groups=groups) == expected
    assert scorer.compare(first * 5, second * 5).p_value < expected.p_value
