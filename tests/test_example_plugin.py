"""`examples/region_attention`, installed beside a wheel of ours and run outside the checkout."""

import json
import re
import shutil
import sys
import sysconfig

import lxml.html
import pytest
import uv

from tests import tiny
from tests.report.pages import read_tables
from tests.test_installation import CHECKOUT, build_wheel, copy_repository, run_command

pytestmark = pytest.mark.slow

PLUGIN = CHECKOUT / "examples/region_attention"
TRANSLATE_EXPORT = """
import sys
sys.modules["jax"] = sys.modules["vgmt_jax"] = sys.modules["vgmt_region_attention"] = None
import numpy as np, torch, transformers

tokenizer = transformers.AutoTokenizer.from_pretrained("exported", trust_remote_code=True)
model = transformers.AutoModelForSeq2SeqLM.from_pretrained("exported", trust_remote_code=True)
inputs = tokenizer([sys.argv[1]], return_tensors="pt")
features = torch.tensor(np.load("features.npy"))[None]
limit = 2 * (inputs["input_ids"].shape[1] - 2) + 10
output = model.generate(**inputs, features=features, num_beams=1, max_new_tokens=limit)
print(" ".join(tokenizer.decode(output[0], skip_special_tokens=True).split()))
"""
TRANSLATE_ARRAY = """
import sys, numpy as np, vgmt_jax

features = np.random.default_rng(0).normal(size=(6, 64)).astype(np.float16).astype(np.float32)
np.save("features.npy", features)
print(*vgmt_jax.Translator.load("run/model", beam=1).translate([sys.argv[1]], [features]))
"""


@pytest.fixture
def environment(tmp_path):
    """A virtual environment with both wheels. Their dependencies are borrowed from this one."""
    venv = tmp_path / "venv"
    run_command(uv.find_uv_bin(), "venv", f"--python={sys.executable}", venv)
    wheels = [
        build_wheel(copy_repository(tmp_path / "source")),
        build_wheel(shutil.copytree(PLUGIN, tmp_path / "plugin")),
    ]
    run_command(uv.find_uv_bin(), "pip", "install", "--no-deps", f"--python={venv}", *wheels)
    (site_packages,) = venv.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return venv


def test_example_plugin_trains_translates_analyzes_reports_and_exports(
    environment, corpus, tmp_path
):
    def run(program, *arguments, **options):
        return run_command(
            environment / "bin" / program, *arguments, cwd=tmp_path, **options
        ).stdout

    assert run("python", "-c", "import vgmt_jax; print(vgmt_jax.__file__)").startswith(
        str(environment)
    )
    settings = ["translation.architecture=region_attention", "translation.epochs=8"]
    for workdir, weight in (("baseline", 0.0), ("run", 0.5)):
        option = f"options.region_attention.alignment_weight={weight}"
        run("vgmt", *tiny.make_train_flags("mmt", corpus, workdir, *settings, option))
    baseline, record = (
        json.loads((tmp_path / name / "run.json").read_text()) for name in ("baseline", "run")
    )
    assert record["config"]["options"] == {"region_attention": {"alignment_weight": 0.5}}
    unweighted, weighted = (
        r["stages"]["translation"]["validations"]["48"] for r in (baseline, record)
    )
    assert weighted["alignment_loss"] < unweighted["alignment_loss"]
    assert 0 < weighted["gate"] < 1
    scores = json.loads((tmp_path / "run/results.json").read_text())["test"]
    assert scores["word_recall"] > 0
    assert "word_recall" in scores["ci95"]

    model, features = "--model=run/model", f"--features={corpus}/features"
    inputs = [f"--input={corpus}/test.en", f"--images={corpus}/test.images"]
    assert (
        run("vgmt", "translate", model, features, *inputs)
        == (tmp_path / "run/translations/test.de").read_text()
    )

    run("vgmt", "analyze", model, features, f"--data={corpus}")
    findings = json.loads((tmp_path / "run/analysis/model.json").read_text())["findings"]
    (layer,) = findings["word_attention"]["weights"]
    assert [sum(head) for head in layer] == pytest.approx([1] * 4, abs=1e-3)

    run("vgmt", "report", "baseline", "run")
    page = lxml.html.parse(tmp_path / "report.html").getroot()
    paired_tests = read_tables(page)["Paired tests on test, en → de"]
    assert "Word recall" in [row["Metric"] for row in paired_tests]
    assert len(page.find_class("word-attention")) == 2

    run("vgmt", "export", model, "--output=exported")
    sentence = (corpus / "test.en").read_text().splitlines()[0]
    assert run("python", "-c", TRANSLATE_ARRAY, sentence) == run(
        "python", "-c", TRANSLATE_EXPORT, sentence
    )


def test_example_plugin_imports_only_documented_names():
    guide = "".join(
        (CHECKOUT / f"docs/{page}.md").read_text("utf-8") for page in ("plugins", "pytorch")
    )
    source = "".join(path.read_text("utf-8") for path in PLUGIN.rglob("*.py"))
    imports = re.findall(r"^from (vgmt_jax\S*) import (.*)", source, re.MULTILINE)
    names = {name for module, imported in imports for name in (module, *imported.split(", "))}
    assert len(names) > 10
    assert {name for name in names if name not in guide} == set()
