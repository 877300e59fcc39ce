import json
from pathlib import Path

import numpy as np
import pytest
import sacrebleu

from vgmt_jax.errors import UserError
from vgmt_jax.main import main
from vgmt_jax.metrics.scores import compute_scores
from vgmt_jax.text_files import encode_lines

TEXTS = {
    "system": ["Zwei Männer stehen an der Straße.", "Ein Hund läuft über das Gras.", ""],
    "baseline": ["Zwei Männer stehen.", "Ein Hund läuft über den Rasen.", "Es regnet."],
    "first": ["Zwei Männer stehen auf der Straße.", "Ein Hund rennt über das Gras.", "Regen."],
    "second": ["An der Straße stehen zwei Männer.", "Ein Hund läuft im Gras.", "Es regnet."],
}


@pytest.fixture(autouse=True)
def text_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, sentences in TEXTS.items():
        Path(name).write_bytes(encode_lines([*sentences, ""]))


@pytest.mark.parametrize("convert_references", [str, Path, TEXTS.get])
@pytest.mark.parametrize("convert_hypotheses", [str, TEXTS.get, lambda name: np.array(TEXTS[name])])
def test_compute_scores_accepts_files_and_lists(convert_hypotheses, convert_references):
    hypotheses = convert_hypotheses("system")
    first, second = convert_references("first"), convert_references("second")
    for references, count in ((first, 1), ([first], 1), ([first, second], 2)):
        expected = sacrebleu.corpus_bleu(TEXTS["system"], [TEXTS["first"], TEXTS["second"]][:count])
        scores = compute_scores(hypotheses, references, "de")
        assert (scores["sentences"], scores["bleu"]) == (3, round(expected.score, 4))


def test_compute_scores_equals_the_json_of_the_score_command(capsys):
    flags = ["--hypotheses=system", "--baseline=baseline", "--references", "first", "second"]
    assert main(["score", *flags, "--language=DE", "--metrics=ter,chrf++", "--json"]) == 0
    scores = compute_scores(
        TEXTS["system"],
        [TEXTS["first"], TEXTS["second"]],
        "de",
        baseline=TEXTS["baseline"],
        metrics=["ter", "chrf++"],
    )
    assert scores == json.loads(capsys.readouterr().out)
    assert "ter_p_value" in scores["baseline"]


@pytest.mark.parametrize(
    ("hypotheses", "references", "message"),
    [
        (["a", "b", "c"], [["a", "A"], ["b", "B"], ["c", "C"]], "references looks transposed"),
        (["a", "b"], [["a"], ["b"]], "references looks transposed"),
        (["a", "b"], ["a", "b", ""], "references has 3 sentences, but hypotheses has 2"),
        (["a"], [["a"], ["a", "b"]], r"references\[1\] has 2 sentences, but hypotheses has 1"),
        (["a", "b"], "first", "first has 4 sentences, but hypotheses has 2"),
        ("system", ["first", "typo"], "'first' is a file, but 'typo' is not"),
        ("first", ["typo"], "first has 4 sentences.* unless all name local files"),
        ("Ein Hund.", ["Ein Hund."], "hypotheses='Ein Hund.': no such file; give sentences as"),
        ([["Ein", "Hund"]], ["Ein Hund"], r"hypotheses\[0\] must be a string, not list"),
        (["a", "b"], ["a", None], r"references\[1\] must be a string, not NoneType"),
        (["a"], None, "references must be a list of sentences or a file, not None"),
        ([], [], "references: is empty"),
    ],
)
def test_compute_scores_rejects_misaligned_or_mistyped_input(hypotheses, references, message):
    with pytest.raises(UserError, match=message):
        compute_scores(hypotheses, references, "de")
