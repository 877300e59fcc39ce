import json
import shutil
from pathlib import Path

import lxml.html
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.report.pages import read_tables
from vgmt_jax.data.splits import make_split
from vgmt_jax.evaluation.overlap import count_overlap
from vgmt_jax.main import main
from vgmt_jax.text_files import encode_lines, read_lines

SENTENCES = st.sampled_from("abcde")
PAIRS = st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1)


def build_split(**text):
    names = [""] * len(next(iter(text.values())))
    return make_split(Path("test.en"), text, names, Path("test.en"), None, "error")


@given(PAIRS, PAIRS)
def test_count_overlap_matches_brute_force_in_either_direction(test, train):
    sources, targets = zip(*test, strict=True)
    train_sources, train_targets = zip(*train, strict=True)
    expected = {
        "pairs": sum(pair in train for pair in test),
        "sources": sum(source in train_sources for source in sources),
        "targets": sum(target in train_targets for target in targets),
    }
    overlaps = count_overlap(
        {"test": build_split(en=sources, de=targets)},
        [build_split(de=train_targets, en=train_sources)],
    )
    assert overlaps == ({"test": expected} if any(expected.values()) else {})


def test_count_overlap_ignores_case_spacing_and_escapes():
    test = build_split(en=["A man's dog.", "A cat."], de=["Die Straße.", "Eine Katze."])
    training = [
        build_split(en=["a man &apos;s  dog ."], de=["DIE STRASSE ."]),
        build_split(en=["A CAT."]),
        build_split(fr=["Eine Katze."]),
    ]
    expected = {"pairs": 1, "sources": 2, "targets": 1}
    assert count_overlap({"test": test}, training) == {"test": expected}


@pytest.mark.slow
def test_commands_show_overlap_with_pretraining_corpus(corpus, tmp_path, capsys):
    pretraining, run = shutil.copytree(corpus, tmp_path / "pretraining"), tmp_path / "run"
    for language in ("en", "de"):
        copied = read_lines(corpus / f"test.{language}")[:3]
        copied += read_lines(corpus / f"val.{language}")[:2]
        with (pretraining / f"train.{language}").open("ab") as file:
            file.write(encode_lines([line.upper() for line in copied]))
    expected = {"pairs": 3, "sources": 3, "targets": 3}
    for _ in ("first run", "resumed run"):
        settings = (f"pretrain.data.dir={pretraining}", "train.max_steps=1")
        assert tiny.run_train("tlm", corpus, run, *settings) == 0
        results = json.loads((run / "results.json").read_text())
        assert results["test"]["train_overlap"] == expected
        assert results["val"]["train_overlap"]["pairs"] == 2
        assert "train_overlap (pairs 3" in capsys.readouterr().out
    for command in ("evaluate", "analyze"):
        flags = [f"--model={run}/model", f"--data={corpus}", "--missing_images=text_only"]
        assert main([command, *flags]) == 0
        assert "pairs 3  sources 3" in capsys.readouterr().out
    assert main(["report", str(run), f"--output={tmp_path}/report.html"]) == 0
    rows = read_tables(lxml.html.parse(tmp_path / "report.html").getroot())
    assert [rows[f"{name}, en → de"][0]["Pairs in training"] for name in results] == [3, 2]


def test_evaluate_checks_its_corpus_for_a_model_outside_a_run(text_run, corpus, tmp_path, capsys):
    model = shutil.copytree(text_run / "model", tmp_path / "model")
    copy = shutil.copytree(corpus, tmp_path / "corpus")
    sources = read_lines(copy / "train.en")[:2] + read_lines(copy / "test.en")[2:]
    (copy / "test.en").write_bytes(encode_lines(sources))
    assert main(["evaluate", f"--model={model}", f"--data={copy}", "--json"]) == 0
    overlap = json.loads(capsys.readouterr().out)["test"]["train_overlap"]
    assert overlap == {"pairs": 0, "sources": 2, "targets": 0}
