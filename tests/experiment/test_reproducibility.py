"""A run's result does not depend on its storage, its mapper or its caches."""

import json
import shutil
from unittest import mock

from tests import tiny
from vgmt_jax import Translator
from vgmt_jax.data.corpus import Corpus
from vgmt_jax.experiment.config import parse_experiment
from vgmt_jax.experiment.preparation import prepare_stages
from vgmt_jax.experiment.workdir import open_workdir
from vgmt_jax.main import main
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.paths import as_path, copy_file, list_files


def test_train_in_a_bucket_resumes_to_the_same_weights(vtlm_run, corpus, capsys):
    bucket = as_path("memory://bucket")
    for name, path in list_files(corpus).items():
        copy_file(path, bucket / "corpus" / name)
    assert tiny.run_train("vtlm", bucket / "corpus", bucket / "run", "train.max_steps=7") == 0
    assert tiny.run_train("vtlm", bucket / "corpus", bucket / "run") == 0
    assert "pretrain: resumes at step 7" in capsys.readouterr().err
    for name in ("model/weights.safetensors", "results.json"):
        assert (bucket / "run" / name).read_bytes() == (vtlm_run / name).read_bytes()
    assert {name.split("/")[0] for name in list_files(bucket / "run/checkpoints/finetune")} == {
        "6",
        "12",
    }
    assert list_files(bucket / "run/tensorboard/finetune")
    files = {"input": "test.en", "images": "test.images", "features": "features", "output": "out"}
    flags = [f"--{flag}={bucket}/corpus/{name}" for flag, name in files.items()]
    assert main(["translate", f"--model={bucket}/run/model", *flags]) == 0
    assert (bucket / "corpus/out").read_bytes() == (vtlm_run / "translations/test.de").read_bytes()
    assert main(["report", f"{bucket}/run", f"--output={bucket}/report.html"]) == 0


def test_train_with_pmap_gives_the_same_weights_and_writes_a_trace(text_run, corpus, tmp_path):
    settings = ("train.mapper=pmap", "train.profile_steps=1")
    assert tiny.run_train("transformer", corpus, tmp_path, *settings) == 0
    tiny.assert_close(*(TrainedModel.load(run / "model").variables for run in (tmp_path, text_run)))
    assert list(tmp_path.glob("tensorboard/translation/plugins/profile/*/*.xplane.pb"))


def test_resumed_run_parses_training_text_only_if_its_bytes_changed(text_run, corpus, tmp_path):
    workdir, moved = (
        shutil.copytree(text_run, tmp_path / "a"),
        shutil.copytree(corpus, tmp_path / "b"),
    )
    experiment = parse_experiment(tiny.load_tiny_config("transformer", moved))

    def list_parsed_splits():
        with (
            mock.patch.object(Corpus, "read", autospec=True, side_effect=Corpus.read) as read,
            open_workdir(workdir, experiment) as opened,
        ):
            prepare_stages(experiment, opened)
        return [call.args[1] for call in read.call_args_list]

    assert "train" not in list_parsed_splits()
    (moved / "train.en").write_bytes((moved / "train.en").read_bytes().replace(b"\n", b"\r\n"))
    assert "train" in list_parsed_splits()


def test_init_continues_a_trained_model_in_another_direction(text_run, corpus, tmp_path):
    settings = (f"translation.init={text_run}/model", "data.source=de", "data.target=en")
    assert tiny.run_train("transformer", corpus, tmp_path, *settings, "train.max_steps=1") == 0
    started_from = json.loads((tmp_path / "run.json").read_text())["stages"]["translation"][
        "started_from"
    ]
    assert started_from == Translator.load(text_run / "model").trained.compute_checksum()
