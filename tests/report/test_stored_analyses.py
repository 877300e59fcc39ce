"""`report` and `analyze` on a stored run: an old format, a read-only directory, and its inputs."""

import errno
import json
import shutil
from pathlib import Path

import lxml.html
import pytest

from tests.report.pages import read_tables
from vgmt_jax import storage
from vgmt_jax.errors import UserError
from vgmt_jax.main import main
from vgmt_jax.report.analyze import analyze
from vgmt_jax.report.write import write_report

V1 = Path(__file__).parents[1] / "fixtures/v1"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run with an analysis of format version 1. It names its corpus by a relative path."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(V1 / "corpus", "corpus")
    return shutil.copytree(V1 / "imagit_run", Path("run"))


def test_report_recomputes_version_1_analysis(run, capsys):
    assert main(["report", str(run)]) == 0
    stored = json.loads((run / "analysis/model.json").read_text())
    assert stored["format_version"] == 3
    assert "run gets no verdict: its output is degenerate" in capsys.readouterr().out
    (row,) = read_tables(lxml.html.parse("report.html").getroot())["Imagined features"]
    assert row["Difference"] == {"value": 0, "ci95": [0, 0]}


def test_report_keeps_version_2_analysis_when_the_data_is_gone(run, capsys):
    assert main(["report", str(run)]) == 0
    expected, path = capsys.readouterr().out, run / "analysis/model.json"
    stored = json.loads(path.read_text())
    colors = stored["findings"]["colours"]
    assert colors["zeroed_difference"] == pytest.approx(
        colors["recovered_zeroed"] - colors["recovered"], abs=0.01
    )
    stored["findings"]["colours"] = {key: colors[key] for key in colors if "zeroed" not in key}
    del stored["request"]["pool"]
    path.write_text(json.dumps(stored | {"format_version": 2}))
    shutil.rmtree("corpus")
    assert main(["report", str(run)]) == 0
    assert capsys.readouterr().out == expected


def test_report_omits_version_1_p_values_when_the_data_is_gone(run):
    shutil.rmtree("corpus")
    assert main(["report", str(run)]) == 0
    page = lxml.html.parse("report.html").getroot()
    assert page.find_class("answer")[0].text == "has no current verdict"
    assert "p = " not in page.text_content()
    (row,) = read_tables(page)["Imagined features"]
    assert (row["R@1"], row.get("p")) == (50, None)
    assert json.loads((run / "analysis/model.json").read_text())["format_version"] == 1


def test_report_and_analyze_work_on_read_only_run(run, monkeypatch, capsys):
    def deny_write(path, record):  # file permissions would not stop root
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    monkeypatch.setattr(storage, "write_json", deny_write)
    assert main(["report", str(run), "--split=val"]) == 0
    assert "analyses are on val" in Path("report.html").read_text()
    assert main(["analyze", f"--model={run}/model", "--data=corpus"]) == 0
    assert "Give --output" in capsys.readouterr().err


@pytest.mark.parametrize("output", ["corpus/train.de", "corpus/features/store.json", "words"])
@pytest.mark.parametrize("command", [["report", "run"], ["analyze", "--model=run/model"]])
def test_output_cannot_replace_input_that_only_the_run_names(run, command, output, capsys):
    Path("words").write_text("dog\n")
    stored = run / "analysis/model.json"
    stored.write_text(stored.read_text().replace('"words": ""', '"words": "words"'))
    content = Path(output).read_bytes()
    assert main([*command, f"--data={V1}/corpus", f"--output={output}"]) == 2
    assert "is also an input" in capsys.readouterr().err
    assert Path(output).read_bytes() == content


def test_python_functions_reject_bad_arguments_before_any_work(run):
    with pytest.raises(UserError, match="is also an input"):
        analyze("run/model", data="corpus", output="run/model/model.json")
    with pytest.raises(UserError, match="is also an input"):
        write_report("run", "run/results.json")
    with pytest.raises(UserError, match="needs data"):
        analyze(run / "model")
    with pytest.raises(UserError, match="unknown analysis option 'feature'"):
        write_report([run], feature="corpus/features")
    with pytest.raises(UserError, match="unknown metric 'tre'"):
        write_report([run], metrics=["tre"])
