import pytest
from hypothesis import given
from hypothesis import strategies as st

from vgmt_jax.errors import UserError
from vgmt_jax.text_files import normalize_text
from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer, estimate_vocabulary_size
from vgmt_jax.tokenization.tokenizer import NUM_SPECIAL_TOKENS

TEXT = ["Die Straße ist weiß.", "Élise a un café à côté.", "ÄRGER im Büro ½ ﬁ"] * 3
TOKENIZER = SentencePieceTokenizer.learn(TEXT)


def test_decode_restores_case_accents_and_ligatures():
    assert [TOKENIZER.decode(ids, "de") for ids in TOKENIZER.encode(TEXT, "de")] == TEXT


@given(st.text(st.characters(codec="utf-8", exclude_characters="\u2581")))
def test_decode_inverts_encode(text):
    assert TOKENIZER.decode(TOKENIZER.encode([text], "de")[0], "de") == normalize_text(text)


def test_encode_treats_special_token_strings_as_text():
    text = "</s> <pad> <special1> <unk> <s> <0x0A>"
    (ids,) = TOKENIZER.encode([text], "de")
    assert min(ids) >= NUM_SPECIAL_TOKENS
    assert TOKENIZER.decode(ids, "de") == text


def test_find_unseen_characters_returns_byte_fallbacks():
    (ids,) = TOKENIZER.encode(["Die 犬 ist 🐕"], "de")
    assert TOKENIZER.find_unseen_characters(ids) == "犬🐕"


def test_learn_rejects_size_below_alphabet():
    with pytest.raises(UserError, match="too small"):
        SentencePieceTokenizer.learn(TEXT, 100)


def test_estimate_vocabulary_size_is_similar_without_spaces():
    words = ["男の", "人が", "長い", "道を", "速く", "走って", "いる"]
    spaced, unspaced = (
        estimate_vocabulary_size([separator.join(words)] * 30_000) for separator in (" ", "")
    )
    assert unspaced == pytest.approx(spaced, rel=0.15)


def test_learn_uses_lines_of_several_kilobytes():
    tokenizer = SentencePieceTokenizer.learn(["Straße " * 1000])
    assert len(tokenizer.encode(["Straße"], "de")[0]) == 1
