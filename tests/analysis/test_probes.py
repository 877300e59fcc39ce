import numpy as np

from vgmt_jax.analysis.probes import make_last_word_mask
from vgmt_jax.data.examples import RaggedTokens, collate


def test_make_last_word_mask_skips_punctuation():
    pair = [
        RaggedTokens.from_token_ids([[20, 21, 30]], 1),
        RaggedTokens.from_token_ids([[22, 30, 23]], 0),
    ]
    text = collate(pair, np.array([[0]]), 12)
    is_word = np.isin(np.arange(40), range(20, 30))
    assert text.tokens[make_last_word_mask(text, is_word, 1)].tolist() == [21]
    assert text.tokens[make_last_word_mask(text, is_word, 0)].tolist() == [23]
