import json
from typing import get_protocol_members

import pytest

from vgmt_jax.errors import UserError
from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer
from vgmt_jax.tokenization.tokenizer import NUM_SPECIAL_TOKENS, Tokenizer
from vgmt_jax.tokenization.vtlm_bpe import VTLMTokenizer


def create_sentencepiece_tokenizer():
    return SentencePieceTokenizer.learn(["ab ba"])


def create_vtlm_tokenizer():
    tokens = [f"<special{index}>" for index in range(NUM_SPECIAL_TOKENS)] + ["ab", "b@@", "a"]
    vocabulary = {"words": tokens, "counts": [1] * len(tokens), "codes": ["a b</w> 1"]}
    return VTLMTokenizer(json.dumps(vocabulary).encode())


@pytest.fixture(params=[create_sentencepiece_tokenizer, create_vtlm_tokenizer])
def tokenizer(request):
    return request.param()


def test_tokenizer_implements_protocol(tokenizer):
    assert get_protocol_members(Tokenizer) <= set(dir(tokenizer))


def test_load_restores_serialized_tokenizer(tokenizer, tmp_path):
    (tmp_path / "vocabulary").write_bytes(tokenizer.serialized)
    loaded = tokenizer.load(tmp_path / "vocabulary")
    assert loaded.get_tokens() == tokenizer.get_tokens()
    assert loaded.decode(tokenizer.encode(["ab ba"], "en")[0], "en") == "ab ba"


def test_load_rejects_corrupt_file(tokenizer, tmp_path):
    (tmp_path / "vocabulary").write_bytes(b"\xff corrupt")
    with pytest.raises(UserError, match="corrupt vocabulary"):
        tokenizer.load(tmp_path / "vocabulary")
