from pathlib import Path

import pytest

from vgmt_jax import load_config
from vgmt_jax.commands.train import parse_overrides
from vgmt_jax.errors import UserError
from vgmt_jax.experiment.config import list_settings, parse_experiment

CONFIGS = Path(__file__).parents[2] / "configs"


def load_experiment(name, *flags):
    return parse_experiment(load_config(name, parse_overrides(flags)))


@pytest.mark.parametrize("name", sorted(path.stem for path in CONFIGS.glob("*.py")))
def test_load_config_has_a_small_and_a_paper_size_by_name_or_path(name):
    flags = ("--config.seed=3", "--config.train.max_steps", "7", "--config.train.score_tests=False")
    small = load_experiment(name, *flags)
    paper = load_experiment(f"{CONFIGS / name}.py:paper", *flags)
    assert (small.model.width, paper.model.width, paper.model.norm) == (128, 512, "post")
    for experiment in (small, paper):
        train = experiment.train
        assert (experiment.seed, train.max_steps, train.score_tests) == (3, 7, False)
        assert [experiment.build_task(stage) for stage in experiment.stages][-1].translates


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("vtml",), "no such config; .* vtlm"),
        (("vtlm:huge",), "no variant 'huge'"),
        (("transformer:fast",), "no variant 'fast'; .* `:quick`"),
        (("tlm", "--config.pretrain.both_ways=true"), "no such setting"),
        (("transformer", "--config.options.imagit.grid=4"), "no such setting"),
        (("vtlm", "--config.data.dri=x"), "did you mean --config.data.dir"),
        (("vtlm", "--config.seed=one"), "'one' is not of type int"),
        (("vtlm", "--config.seed"), "needs a value"),
        (
            ("vtlm", "--config.finetune.dropout.hidden=1.5"),
            r"config.finetune.dropout.hidden: .*< 1",
        ),
        (("vtlm", "--config.data.missing_images=drop"), "config.data.missing_images"),
        (("vtlm", "--config.model.heads=3"), "divi"),
        (("vtlm", "--config.stages=tune"), "config.stages"),
        (("vtlm", "--config.finetune.architecture=mine"), "unknown architecture 'mine'.*--plugin"),
        (("vtlm", "--config.finetune.objective=mine"), "unknown objective 'mine'.*--plugin"),
        (("vtlm", "--beam=3"), "unknown flag"),
    ],
)
def test_load_config_names_the_invalid_setting(arguments, message):
    with pytest.raises(UserError, match=message):
        load_experiment(*arguments)


def test_parse_experiment_keeps_only_the_stages_that_lead_to_the_last():
    assert list(load_experiment("vtlm").stages) == ["pretrain", "finetune"]
    assert list(load_experiment("vtlm", "--config.finetune.init=a/pretrain").stages) == ["finetune"]
    assert list(load_experiment("vtlm", "--config.stages=pretrain").stages) == ["pretrain"]


def test_load_config_gives_each_stage_its_own_copy_of_shared_values():
    config = load_config("vtlm")
    config.pretrain.optimizer.learning_rate = 0.5
    assert config.finetune.optimizer.learning_rate == 0.004
    with pytest.raises(AttributeError, match="epochs"):
        config.pretrain.epoch = 3


def test_load_config_swaps_the_keys_of_a_changed_objective():
    config = load_config(
        "imagit", {"translation.both_ways": True, "translation.objective": "translation"}
    )
    assert config.translation.both_ways
    assert "losses" not in config.translation


def test_load_config_fills_in_a_minimal_file(tmp_path):
    stage = {"objective": "translation", "architecture": "nmt", "optimizer": {"weight_decay": 0}}
    (tmp_path / "mine.py").write_text(f"def get_config():\n    return {{'main': {stage}}}")
    settings = list_settings(
        load_config(tmp_path / "mine.py", {"main.optimizer.weight_decay": ".1"})
    )
    assert (settings["stages"], settings["main.optimizer.weight_decay"]) == (("main",), 0.1)
    assert settings["model.width"] == 128
