import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vgmt_jax.decoding.beam_search import SearchCapacity, SearchModel, beam_search
from vgmt_jax.settings import SearchSettings
from vgmt_jax.tokenization.tokenizer import EOS, NUM_SPECIAL_TOKENS

TOKENS = range(NUM_SPECIAL_TOKENS, NUM_SPECIAL_TOKENS + 3)
MAX_LENGTHS = np.array([4, 2, 1, 4, 3, 4, 2, 0])
SLOT_COUNT, STATE_COUNT = 3, 101


def make_language_models(seed):
    """Returns log-probabilities [sentences, states, vocabulary]. A state is a prefix's hash."""
    shape = (len(MAX_LENGTHS), STATE_COUNT, TOKENS.stop)
    logits = 2 * np.random.default_rng(seed).normal(size=shape)
    logits[..., EOS + 1 : NUM_SPECIAL_TOKENS] -= 3
    return np.asarray(jax.nn.log_softmax(logits))


def get_log_probs(model, prefix):
    prefix_hash = sum(token * 7**position for position, token in enumerate([EOS, *prefix]))
    return model[prefix_hash % STATE_COUNT]


@jax.jit(static_argnums=(1, 2, 3, 4, 5))
def run_beam_search(models, settings, num_hypotheses, cache_size, steps_per_iteration, normalize):
    def decode_step(inputs, models, cache):
        """Reads each hypothesis's prefix from the cache, as a decoder does."""
        tokens, positions, cache_indices, cache_mask = inputs
        values = tokens * 7 ** positions[:, None]
        cache = cache.at[jnp.arange(SLOT_COUNT)[:, None], cache_indices].set(values)
        states = (cache_mask * cache[:, None]).sum(axis=2) % STATE_COUNT
        return jnp.take_along_axis(models, states[..., None], axis=1).transpose(2, 0, 1), cache

    capacity = SearchCapacity(SLOT_COUNT, 2, cache_size, MAX_LENGTHS.max(), steps_per_iteration)
    cache = jnp.ones((SLOT_COUNT, cache_size), int)
    model = SearchModel(models.__getitem__, decode_step, cache, TOKENS.stop)
    max_lengths = jnp.array(MAX_LENGTHS)
    return beam_search(model, max_lengths, capacity, settings, num_hypotheses, normalize=normalize)


def find_hypotheses(
    models, num_hypotheses=1, cache_size=0, steps_per_iteration=1, normalize=True, **settings
):
    """Gives None for a sentence that overflows the cache. The default cache cannot overflow."""
    cache_size = cache_size or settings["beam"] * (MAX_LENGTHS.max() + 1)
    outputs = run_beam_search(
        models,
        SearchSettings(**settings),
        num_hypotheses,
        cache_size,
        steps_per_iteration,
        normalize,
    )
    finished, done_flags = jax.device_get(outputs)
    results = []
    for is_done, *fields in zip(done_flags, *finished, strict=True):
        hypotheses = [
            tokens[:length].tolist()
            for tokens, length, score in zip(*fields, strict=True)
            if score > -np.inf
        ]
        results.append(hypotheses if is_done else None)
    return results


@pytest.mark.parametrize(("length_penalty", "num_hypotheses"), [(0.0, 1), (1.0, 1), (2.0, 15)])
@given(st.integers(0, 10_000))
def test_beam_search_with_unbounded_beam_is_exhaustive(length_penalty, num_hypotheses, seed):
    def search_exhaustively(model, max_length):
        def compute_score(sentence):
            tokens = [*sentence, EOS]
            log_probs = [
                get_log_probs(model, tokens[:position])[token]
                for position, token in enumerate(tokens)
            ]
            return sum(log_probs) / len(tokens) ** length_penalty

        sentences = [
            list(sentence)
            for length in range(1, max_length + 1)
            for sentence in itertools.product(TOKENS, repeat=length)
        ]
        return sorted(sentences, key=compute_score, reverse=True)[:num_hypotheses]

    models = make_language_models(seed)
    expected = list(map(search_exhaustively, models, MAX_LENGTHS, strict=True))
    actual = find_hypotheses(models, num_hypotheses, beam=4 * 3**3, length_penalty=length_penalty)
    assert actual == expected


@pytest.mark.parametrize("normalize", [True, False])
@given(st.integers(0, 10_000))
def test_beam_search_with_beam_of_one_is_greedy(normalize, seed):
    def search_greedily(model, max_length):
        sentence = []
        while len(sentence) < max_length:
            allowed = [*TOKENS, EOS] if sentence else TOKENS
            token = max(allowed, key=get_log_probs(model, sentence).__getitem__)
            if token == EOS:
                break
            sentence.append(token)
        return [sentence] if max_length else []

    models = make_language_models(seed)
    expected = list(map(search_greedily, models, MAX_LENGTHS, strict=True))
    assert find_hypotheses(models, beam=1, normalize=normalize) == expected


@given(st.integers(0, 10_000))
def test_beam_search_with_small_cache_gives_same_result_or_reports_overflow(seed):
    models = make_language_models(seed)
    results = find_hypotheses(models, beam=3, cache_size=7, steps_per_iteration=3)
    expected_results = find_hypotheses(models, beam=3)
    assert None not in expected_results
    for result, expected, max_length in zip(results, expected_results, MAX_LENGTHS, strict=True):
        assert result == expected or (result is None and max_length > 2)
