"""The manual's commands parse, its links resolve, and its plugins train."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests import tiny
from vgmt_jax.commands.train import parse_overrides
from vgmt_jax.experiment.config import load_config, parse_experiment
from vgmt_jax.main import main, parse_args
from vgmt_jax.models import architectures
from vgmt_jax.registry import ARCHITECTURES, EXTRACTORS, METRICS, TASKS

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_has_valid_commands_and_links(page):
    for block in read_code_blocks(page, "sh"):
        for command in re.findall(r"\bvgmt (.*)", block.replace("\\\n", " ")):
            words = [word for word in shlex.split(command, comments=True) if word[0] not in "[$"]
            flags = parse_args(words)
            if flags.command == "train" and not flags.plugin:
                assert parse_experiment(
                    load_config(flags.config, parse_overrides(flags.overrides))
                ).stages
    for link, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / link if link else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*?)\??$", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]


def test_demo_readme_and_tutorial_use_distinct_work_directories():
    pages = (CHECKOUT / "README.md", CHECKOUT / "docs/tutorial.md")
    commands = "".join(block for page in pages for block in read_code_blocks(page, "sh"))
    demo = re.search(r"--config=configs/(\w+)", (CHECKOUT / "Makefile").read_text("utf-8"))[1]
    workdirs = [f"runs/{demo}", *re.findall(r"--workdir=(\S+)", commands)]
    assert len(set(workdirs)) == len(workdirs) > 2


@pytest.fixture
def restore_registries(monkeypatch):
    for registry in (ARCHITECTURES, TASKS, METRICS, EXTRACTORS):
        registry.list_names()
        monkeypatch.setattr(registry, "_classes", dict(registry._classes))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.slow
@pytest.mark.usefixtures("restore_registries")
@pytest.mark.parametrize(
    "settings",
    [
        ["translation.architecture=pooled"],
        ["translation.architecture=penalized", "options.penalized.weight=1"],
        ["translation.architecture=gated_decoder", "translation.objective=partial"],
    ],
)
def test_plugin_guide_examples_train(corpus, tmp_path, settings):
    blocks = read_code_blocks(CHECKOUT / "docs/plugins.md", "python")
    plugin = tmp_path / f"{tmp_path.name}.py"
    plugin.write_text("\n".join(block for block in blocks if "register_torch_model" not in block))
    flags = tiny.make_train_flags("mmt", corpus, tmp_path / "run", "train.max_steps=1", *settings)
    assert main([*flags, f"--plugin={plugin}"]) == 0
    assert json.loads((tmp_path / "run/results.json").read_text())["test"]["exact_match"] == 0


@pytest.mark.usefixtures("restore_registries")
def test_released_fusion_example_trains_unchanged(corpus, tmp_path, monkeypatch):
    shutil.copy(CHECKOUT / "tests/fixtures/v1/pooled.py.txt", tmp_path / "pooled.py")
    monkeypatch.setattr(architectures, "__path__", [*architectures.__path__, str(tmp_path)])
    settings = ("translation.architecture=pooled", "train.max_steps=1")
    assert tiny.run_train("mmt", corpus, tmp_path / "run", *settings) == 0
    assert sys.modules.pop(f"{architectures.__name__}.pooled").MODEL.sees_pictures
