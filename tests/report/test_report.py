"""`vgmt report` on tiny runs of a text-only, a vTLM and an ImagiT model."""

import json
import os
import shutil
import subprocess

import lxml.html
import pytest
from PIL import Image

from tests import tiny
from tests.report.pages import read_tables
from vgmt_jax.main import main

MARKUP_NAME = "_<img src=x onerror=alert(1)> $\\frac$ & 100%"
RUN_NAMES = ["text", MARKUP_NAME, "imagit", "text-1"]


@pytest.fixture(scope="module")
def report_path(text_run, vtlm_run, imagit_run, corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    for name, run in {"text": text_run, MARKUP_NAME: vtlm_run, "imagit": imagit_run}.items():
        shutil.copytree(run, directory / name)
    assert tiny.run_train("transformer", corpus, directory / "text-1", "seed=1") == 0
    (directory / "images").mkdir()
    for name in (corpus / "test.images").read_text().split():
        Image.new("RGB", (64, 64), "teal").save(directory / "images" / name, "png")
    runs = [str(directory / name) for name in RUN_NAMES]
    flags = [f"--output={directory}/report.html", f"--images={directory}/images", "--metrics=ter"]
    assert main(["report", *runs, *flags]) == 0
    return directory / "report.html"


def test_report_is_self_contained_and_escapes_names(report_path):
    page = lxml.html.parse(report_path).getroot()
    assert all(url.startswith("data:image/") for *_, url, _ in page.iterlinks())
    assert not page.xpath("//script | //*[@onerror]")
    assert [name.text for name in page.find_class("name")] == RUN_NAMES
    assert page.find_class("answer")[0].text == "takes no image"
    assert len(page.find_class("word-attention")) == 2


def test_report_tables_hold_run_results_and_mean_over_seeds(report_path):
    tables = read_tables(lxml.html.parse(report_path).getroot())
    expected_chrf = {
        name: json.loads((report_path.parent / name / "results.json").read_text())["test"]["chrf"]
        for name in RUN_NAMES
    }
    assert {row["Run"]: row["chrF"]["value"] for row in tables["test, en → de"]} == expected_chrf
    (seed_row,) = tables["Over seeds"]
    expected_mean = (expected_chrf["text"] + expected_chrf["text-1"]) / 2
    assert seed_row["chrF"]["value"] == pytest.approx(expected_mean)
    assert {"Wrong-image test", "Imagined features", "Masked-token probes"} < set(tables)
    assert [row["Run"] for row in tables["Paired tests on test, en → de"]] == RUN_NAMES[1:]


def test_report_reuses_stored_analysis_unless_options_change_it(report_path, capsys):
    run = report_path.parent / "text-1"
    output = run / "analysis/again.html"  # a page inside the run may be replaced
    command = ["report", str(run), f"--output={output}", "--metrics=chrf++"]
    assert main(command) == 0
    assert "Analyzing" not in capsys.readouterr().err
    assert main([*command, "--split=val"]) == 0
    assert "Analyzing" in capsys.readouterr().err
    tables = read_tables(lxml.html.parse(output).getroot())
    assert "chrF++" in tables["test, en → de"][0]
    assert "chrF++" in tables["val, en → de"][0]


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("chromium") is None, reason="Chromium is not installed")
def test_report_renders_in_chromium_with_all_images_and_no_overflow(report_path, tmp_path):
    script = """<script>addEventListener("load", () => document.title = JSON.stringify({
        broken: [...document.images].filter(image => !image.naturalWidth).length,
        overflow: document.documentElement.scrollWidth > innerWidth,
        drawn: document.images.length > 30}))</script>"""
    page = report_path.read_text().replace("default-src 'none';", "script-src 'unsafe-inline';")
    (tmp_path / "page.html").write_text(page + script)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
        "--disable-background-networking",
        "--disable-component-update",
        "--window-size=1200,900",
        f"--user-data-dir={tmp_path}/profile",
    ]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    rendered = lxml.html.fromstring(subprocess.check_output(command, timeout=120))
    checks = json.loads(rendered.findtext(".//title"))
    assert checks == {"broken": 0, "overflow": False, "drawn": True}
