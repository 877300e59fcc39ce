import contextlib
import io
import json
import shutil
import subprocess
import sys

import pytest

from vgmt_jax import Translator
from vgmt_jax.main import COMMANDS, main


def test_help_imports_no_heavy_library():
    program = (
        "import sys, vgmt_jax.main; vgmt_jax.main.build_parser();"
        "print({'jax', 'tensorflow', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_command_help_has_example(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"vgmt {command} " in capsys.readouterr().out.split("\n\n", 1)[1]


def test_translate_output_is_equal_for_file_pipe_and_python(
    text_run, tmp_path, capsysbinary, monkeypatch
):
    lines, model = ["A cook sees a cat.", "", "A tall farmer.", ""], f"--model={text_run}/model"
    content = ("\r\n".join(lines) + "\r\n").encode("utf-8-sig")
    expected = "".join(f"{line}\n" for line in Translator.load(text_run / "model").translate(lines))
    (tmp_path / "in").write_bytes(content)
    assert main(["translate", model, f"--input={tmp_path}/in", f"--output={tmp_path}/out"]) == 0
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert main(["translate", model]) == 0
    assert (tmp_path / "out").read_bytes() == capsysbinary.readouterr().out == expected.encode()


def test_translate_failure_leaves_files_unchanged(text_run, tmp_path, capsys):
    (tmp_path / "in").write_bytes(b"A cat.\nA caf\xe9.\n")
    (tmp_path / "out").write_text("original")
    command = ["translate", f"--model={text_run}/model", f"--output={tmp_path}/out"]
    assert main([*command, f"--input={tmp_path}/in"]) == 2
    assert main([*command, f"--input={tmp_path}/out"]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "in, line 2: not UTF-8" in first
    assert "also an input" in second
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out"}
    assert (tmp_path / "out").read_text() == "original"


def test_translate_score_and_evaluate_match_run_results(vtlm_run, corpus, tmp_path, capsys):
    expected = json.loads((vtlm_run / "results.json").read_text())
    model, output = [f"--model={vtlm_run}/model", f"--features={corpus}/features"], tmp_path / "out"
    assert main(["evaluate", *model, f"--data={corpus}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == expected

    files = [f"--input={corpus}/test.en", f"--images={corpus}/test.images", f"--output={output}"]
    assert main(["translate", *model, *files]) == 0
    assert output.read_bytes() == (vtlm_run / "translations/test.de").read_bytes()

    files = [f"--hypotheses={output}", f"--references={corpus}/test.de"]
    assert main(["score", *files, "--language=DE", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) | {"with_picture": 12} == expected["test"]


def test_translate_nbest_and_given_preserve_line_numbers(text_run, tmp_path, capsys):
    sentences, translations = ["A cat.", "", "A dog.", ""], ["Eine Katze.", "", "Ein Hund.", ""]
    translator = Translator.load(text_run / "model")
    (tmp_path / "my text").write_text("\n".join(sentences) + "\n")
    (tmp_path / "given").write_text("\n".join(translations[:3]))
    command = ["translate", f"--model={text_run}/model", f"--input={tmp_path}/my text"]
    assert main([*command, "--nbest=2"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{line}\t{candidate.score:.4f}\t{candidate.text}"
        for line in (1, 3)
        for candidate in translator.nbest(sentences)[line - 1]
    ]
    assert main([*command, f"--given={tmp_path}/given"]) == 0
    first, _, third, _ = translator.score(sentences, translations)
    assert capsys.readouterr().out == f"{first:.4f}\n\n{third:.4f}\n\n"


def test_commands_reject_output_that_is_an_input(text_run, corpus, tmp_path, capsys):
    run, store = shutil.copytree(text_run, tmp_path / "run"), corpus / "features"
    for command, input_path in [
        (["analyze", f"--model={run}/model", f"--data={corpus}"], corpus / "test.de"),
        (["analyze", f"--model={run}/model", f"--data={corpus}"], run / "model/model.json"),
        (["report", str(run)], run / "results.json"),
        (["translate", f"--model={run}/model", f"--features={store}"], store / "store.json"),
        (
            ["translate", f"--model={run}/model", f"--input={corpus}/test.en"],
            run / "model/model.json",
        ),
    ]:
        assert main([*command, f"--output={input_path}"]) == 2
        assert "is also an input" in capsys.readouterr().err


def test_score_prints_to_ascii_terminal(corpus):
    files = [f"--{name}={corpus}/test.de" for name in ("hypotheses", "references")]
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
        assert main(["score", *files, "--language=de"]) == 0
    terminal.seek(0)
    assert "bleu 100.00" in terminal.read()
