import numpy as np

from vgmt_jax.data.examples import RaggedTokens, collate
from vgmt_jax.objectives.translation import shift_labels
from vgmt_jax.tokenization.tokenizer import EOS


def test_shift_labels_ends_each_packed_sentence_with_eos():
    sentences = RaggedTokens.from_token_ids([[20, 21], [30]], 0).drop_final_eos()
    packed = collate([sentences], np.array([[0, 1]]), 5)
    assert shift_labels(packed).tolist() == [[20, 21, EOS, 30, EOS]]
