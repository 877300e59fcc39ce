import pytest
from hypothesis import given
from hypothesis import strategies as st

from vgmt_jax.text_files import normalize_text
from vgmt_jax.tokenization.sentences import estimate_max_sentences, join_sentences, split_sentences


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["A dog runs on the beach.", "Two men are cooking in a kitchen."]),
        ("en_XX", ["Mr. Smith walks in St. Louis.", "Does he?"]),
        ("en", ["a dog runs .", "two men cook ."]),
        ("en", ["1. A dog runs. ..."]),
        ("deu", ["Am 3. Mai ist z. B. ein Hund da.", "Er rennt."]),
        ("ja-JP", ["男が走る。", "犬が吠える！", "猫が寝る。"]),
        ("hi", ["वह दौड़ता है।", "वह खाता है।"]),
        ("src", ["A dog runs.", "A cat sleeps."]),
    ],
)
def test_split_sentences_inverts_join_sentences(language, sentences):
    line = ("" if language == "ja-JP" else " ").join(sentences)
    assert join_sentences(sentences) == line
    assert split_sentences(line, language) == sentences


@given(st.text('Aab1 .!?"()。犬\n\t') | st.text(), st.sampled_from(["en", "de", "zh", "th"]))
def test_split_sentences_keeps_every_character(line, language):
    sentences = split_sentences(line, language)
    assert "".join(sentences).replace(" ", "") == normalize_text(line).replace(" ", "")
    assert all(sentences) or sentences == [""]


@pytest.mark.parametrize(("paragraph_count", "expected"), [(0, 1), (2, 1), (20, 3), (100, 3)])
def test_estimate_max_sentences_ignores_rare_paragraphs(paragraph_count, expected):
    lines = ["It runs. It sits. It eats."] * paragraph_count
    lines += ["It runs."] * (100 - paragraph_count)
    assert estimate_max_sentences(lines, "en") == expected
