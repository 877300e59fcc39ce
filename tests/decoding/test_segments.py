import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vgmt_jax import Translator
from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.segments import Candidate, join_candidates, split_into_segments

SENTENCES = ["A cook sees a red dog in the park.", "A tall singer paints a blue cat in the snow."]


def test_translator_translates_each_sentence_of_a_line(vtlm_run, corpus):
    translator, features = Translator.load(vtlm_run / "model"), corpus / "features"
    first, second = translator.translate(SENTENCES, ["test-1"] * 2, features)
    lines, images = ["", " ".join(SENTENCES), SENTENCES[0]], ["test-0", "test-1", "test-1"]
    assert translator.translate(lines, images, features) == ["", f"{first} {second}", first]
    assert translator.nbest(lines, images, features)[1][0].text == f"{first} {second}"


def test_translator_takes_a_line_longer_than_the_position_limit(text_run):
    translator = Translator.load(text_run / "model")
    expected = " ".join(translator.translate(SENTENCES) * 40)
    assert translator.translate([" ".join(SENTENCES * 40)]) == [expected]


def test_translator_does_not_split_lines_within_max_sentences(text_run, tmp_path):
    path = shutil.copytree(text_run / "model", tmp_path / "model") / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_sentences": 2}))
    translator, line = Translator.load(path.parent), " ".join(SENTENCES)
    (unsplit,) = translator.translate([line])
    assert unsplit != " ".join(translator.translate(SENTENCES))
    assert translator.translate([f"{line} {line}"]) == [f"{unsplit} {unsplit}"]


def test_split_into_segments_moves_masked_spans_with_their_sentence():
    text = {"en": ["A red dog. A blue cat.", "A cow."]}
    spans = [[(2, 5), (13, 17)], []]
    split = Split(Path("x"), text, np.array([7, 8]), np.array([1, 2]), masked_spans=spans)
    segments, counts = split_into_segments(split, 1)
    assert segments.source == ["A red dog.", "A blue cat.", "A cow."]
    assert segments.masked_spans == [[(2, 5)], [(2, 6)], []]
    assert (segments.image_indices.tolist(), counts.tolist()) == ([7, 7, 8], [2, 1])


@given(st.lists(st.lists(st.floats(-9, 0), min_size=1, max_size=3), min_size=2, max_size=4))
def test_join_candidates_equals_brute_force(scores):
    segments = [
        [Candidate(repr(score), score) for score in sorted(segment, reverse=True)]
        for segment in scores
    ]
    expected = sorted(map(np.mean, itertools.product(*scores)), reverse=True)[:3]
    joined = join_candidates(segments, 3)
    assert [candidate.score for candidate in joined] == pytest.approx(expected)
    for text, score in joined:
        assert np.mean([float(word) for word in text.split()]) == pytest.approx(score)
