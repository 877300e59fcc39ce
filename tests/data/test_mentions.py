import html
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vgmt_jax.data import mentions
from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.mentions import MentionFiles
from vgmt_jax.data.splits import Split
from vgmt_jax.errors import UserError
from vgmt_jax.text_files import read_lines
from vgmt_jax.tokenization.moses import extract_alphanumerics
from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer
from vgmt_jax.tokenization.tokenizer import MASK

SENTENCES = ["A man's “Red” T-shirt, at the café.", "Nothing here.", "Two dogs chase him."]
SPLIT = Split(Path("val.en"), {"en": SENTENCES}, np.full(3, -1), np.arange(1, 4))
TOKENIZER = SentencePieceTokenizer.learn(SENTENCES)


def extract_words(spans_by_sentence, sentences=SENTENCES):
    return [
        [sentence[start:end] for start, end in spans]
        for sentence, spans in zip(sentences, spans_by_sentence, strict=True)
    ]


def test_read_positions_maps_token_positions_to_raw_text(tmp_path):
    (tmp_path / "val.color.position").write_text("4 6 10 \n-1\n1\n")
    colors = mentions.read_positions(SPLIT, tmp_path, "color")
    assert extract_words(colors) == [["Red", "T-shirt", "café"], [], ["dogs"]]
    (tmp_path / "val.color.position").write_text("4\n3\n1\n")
    with pytest.raises(UserError, match="line 2: expected positions among 3 tokens, got '3'"):
        mentions.read_positions(SPLIT, tmp_path, "color")


def test_find_entities_reads_flickr30k_annotations_or_word_list(tmp_path):
    (tmp_path / "1.txt").write_text(
        "[/EN#1/animals/other Two dogs] chase [/EN#0/notvisual him] .\n"
    )
    (tmp_path / "list").write_text("MAN 12\n\ncafe\u0301\n")
    annotated = mentions.find_entities(SPLIT, MentionFiles(entities=str(tmp_path)))
    assert extract_words(annotated) == [[], [], ["dogs"]]
    listed = mentions.find_entities(SPLIT, MentionFiles(words=str(tmp_path / "list")))
    assert extract_words(listed) == [["man", "café"], [], []]


def test_sample_mentions_returns_superset_for_higher_probability():
    candidates = [[mentions.Mention(offset, offset + 1) for offset in range(2000)]]
    empty, small, large = (
        set(mentions.sample_mentions(candidates, probability)[0]) for probability in (0, 0.15, 0.6)
    )
    assert set() == empty < small < large
    assert len(large) / 2000 == pytest.approx(0.6, abs=0.03)


@given(st.lists(st.tuples(st.text("Adog犬é", min_size=1), st.booleans()), min_size=1))
def test_encode_replaces_only_masked_words_with_one_mask_each(marked_words):
    words = [word for word, _ in marked_words]
    sentence = " ".join(words)
    (spans,) = mentions.find_listed_words([sentence], {word.lower() for word in words})
    masked_spans, expected = [], []
    for span, (word, is_masked) in zip(spans, marked_words, strict=True):
        if is_masked:
            masked_spans.append(span)
            expected.append(MASK)
        else:
            expected += TOKENIZER.encode([word], "de")[0]
    assert TOKENIZER.encode([sentence], "en", [masked_spans]) == [expected]


def test_encode_keeps_punctuation_next_to_masked_word():
    (ids,) = TOKENIZER.encode(["Nothing here."], "en", [[(8, 12)]])
    assert TOKENIZER.decode([token_id for token_id in ids if token_id != MASK], "en") == "Nothing."


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_2016_flickr", "train"])
def test_read_positions_matches_real_tokenized_files(real_data, name):
    split = Corpus(real_data / "multi30k", "en").read(name, None, "error")
    spans = mentions.read_positions(split, real_data / "masking", "noun")
    nouns = extract_words(spans, split.source)
    tokenized = read_lines(real_data / f"multi30k/data/task1/tok/{name}.lc.norm.tok.en")
    positions = read_lines(real_data / f"masking/positions/{name}.noun.position")
    for actual, tokens, line in zip(nouns, tokenized, positions, strict=True):
        expected = [
            extract_alphanumerics(html.unescape(tokens.split()[int(position)]))
            for position in line.split()
            if position != "-1"
        ]
        assert list(map(extract_alphanumerics, actual)) == list(filter(None, expected))
