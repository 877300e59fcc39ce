import functools
import json

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from vgmt_jax.data.examples import EMPTY_SLOT, RaggedTokens, collate
from vgmt_jax.objectives.subword_noise import SubwordSplitter
from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer
from vgmt_jax.tokenization.tokenizer import EOS, NUM_SPECIAL_TOKENS, PAD
from vgmt_jax.tokenization.vtlm_bpe import VTLMTokenizer

WORDS = ["a", "dog", "dogs", "runs", "running", "über", "straße", "."]
TOKENIZER = SentencePieceTokenizer.learn([" ".join(WORDS), " ".join(reversed(WORDS))] * 20)
SLOTS, LENGTH = np.array([[0, 1], [2, EMPTY_SLOT], [EMPTY_SLOT, EMPTY_SLOT]]), 16
SENTENCE = st.lists(st.sampled_from(WORDS), min_size=1, max_size=6).map(" ".join)


def collate_sentences(token_ids, length):
    return collate([RaggedTokens.from_token_ids(token_ids, np.array([0, 1, 1]))], SLOTS, length)


@functools.partial(jax.jit, static_argnames=("probability", "max_positions"))
def apply_splitter(text, probability, step, max_positions=LENGTH + 4):
    rng = tiny.make_rng(len(text.tokens), step)
    return SubwordSplitter(TOKENIZER.build_split_table(), probability, max_positions)(
        text, rng, "source"
    )


@given(st.lists(SENTENCE, min_size=3, max_size=3), st.sampled_from([0.3, 1]), st.integers(0, 99))
def test_subword_splitter_preserves_text_and_batch_layout(sentences, probability, step):
    actual = jax.device_get(
        apply_splitter(
            collate_sentences(TOKENIZER.encode(sentences, "en"), LENGTH), probability, step
        )
    )
    ids_with_eos = [
        actual.tokens[index][actual.segments[index] == segment]
        for index, segment in [(0, 1), (0, 2), (1, 1)]
    ]
    assert all(ids[0] == ids[-1] == EOS for ids in ids_with_eos)
    token_ids = [ids[1:-1].tolist() for ids in ids_with_eos]
    assert [TOKENIZER.decode(ids, "en") for ids in token_ids] == sentences
    jax.tree.map(np.testing.assert_array_equal, actual, collate_sentences(token_ids, LENGTH + 4))


def test_subword_splitter_splits_with_probability_until_sequence_is_full():
    text = collate_sentences(TOKENIZER.encode(["dog " * 6, "runs " * 6, "dogs " * 2], "en"), LENGTH)

    def count_added_tokens(*arguments):
        return (apply_splitter(text, *arguments).tokens != PAD).sum(1) - (text.tokens != PAD).sum(1)

    assert count_added_tokens(0.0, 0).tolist() == [0, 0, 0]
    assert count_added_tokens(1.0, 0).tolist() == [4, 2, 0]
    assert count_added_tokens(1.0, 0, 5).tolist() == [0, 1, 0]
    assert abs(np.mean([count_added_tokens(0.25, step)[1] for step in range(400)]) - 0.5) < 0.1


def test_vtlm_split_table_preserves_continuation_markers():
    tokens = [*map(str, range(NUM_SPECIAL_TOKENS)), "dogs", "dog@@", "s", "dog", "do@@", "g@@"]
    stored = {"words": tokens, "counts": [], "codes": []}
    split_table = VTLMTokenizer(json.dumps(stored).encode()).build_split_table()
    splits = {
        tokens[index]: {(tokens[a], tokens[b]) for a, b in pairs}
        for index, pairs in enumerate(split_table)
    }
    assert splits["dogs"] == {("dog@@", "s")}
    assert splits["dog@@"] == {("do@@", "g@@")}
    assert splits["dog"] == {(tokens[PAD], tokens[PAD])}
