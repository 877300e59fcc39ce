"""Tests of VTLM checkpoints, against the outputs of VTLM's original code for the same weights."""

import json
import os

import numpy as np
import pytest

from tests import tiny
from vgmt_jax import Translator
from vgmt_jax.data.records import Batch, Regions, TokenBatch
from vgmt_jax.main import main
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.architectures.masked_lm import MaskedLMInputs
from vgmt_jax.models.noise import DropoutRates
from vgmt_jax.tokenization.vtlm_bpe import VTLMTokenizer

pytestmark = pytest.mark.slow

SPECIAL_TOKENS = ["<s>", "</s>", "<pad>", "<unk>", *(f"<special{n}>" for n in range(10))]
FLAGS = {"masked_lm": {}, "nmt": {"mt_steps": [("en", "de")]}, "mmt": {"mmt_steps": [("en", "de")]}}


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def reference(real_data):
    return dict(np.load(real_data / "vtlm/outputs.npz"))


@pytest.fixture(scope="module")
def vocabulary(real_data):
    return SPECIAL_TOKENS + [
        line.split(" ")[0] for line in (real_data / "vtlm/bpe50k.vocab").read_text().splitlines()
    ]


@pytest.fixture
def make_checkpoint(torch, reference, vocabulary):
    def build(architecture, prefix="", without="?"):
        entries = (
            {"model": "encoder"}
            if architecture == "masked_lm"
            else {s: s for s in ("encoder", "decoder")}
        )
        state_dicts = {
            entry: {
                prefix + key.partition("/")[2]: torch.tensor(reference[key])
                for key in reference
                if key.startswith(stack) and not key.endswith(without)
            }
            for entry, stack in entries.items()
        }
        flags = {
            "n_heads": 4,
            "mask_scores": np.ones(60),
            "pred_probs": torch.ones(3),
            **FLAGS[architecture],
        }
        return state_dicts | {
            "params": flags,
            "best_metrics": {"valid_bleu": np.float64(1)},
            "dico_id2word": dict(enumerate(vocabulary[:60])),
            "dico_counts": dict.fromkeys(vocabulary[:60], 7),
        }

    return build


@pytest.fixture
def run_import(torch, real_data, tmp_path):
    def run(content, **save_options):
        torch.save(content, tmp_path / "vtlm.pth", **save_options)
        flags = [f"--checkpoint={tmp_path}/vtlm.pth", f"--codes={real_data}/vtlm/bpe50k.codes"]
        return main(["import", *flags, f"--output={tmp_path}/model"])

    return run


def load_model(directory):
    trained = TrainedModel.load(directory / "model")
    return build_model(trained.metadata.model), trained.variables


def make_text(reference, name, language=None):
    tokens = reference[f"{name}/tokens"]
    columns = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
    positions = reference.get(f"{name}/positions", columns)
    languages = reference.get(f"{name}/languages", np.full(tokens.shape, language))
    return TokenBatch(
        tokens, positions, languages, (columns < reference[f"{name}/lengths"][:, None]) * 1
    )


def make_regions(reference):
    return Regions(
        reference["regions/features"], reference["regions/boxes"], None, None, np.ones((3, 5), bool)
    )


def assert_close_except_padding(actual, expected, sentences):
    is_token = sentences.segments > 0
    np.testing.assert_allclose(np.asarray(actual)[is_token], expected[is_token], atol=1e-4, rtol=0)


def test_import_matches_reference_masked_lm_logits(
    reference, make_checkpoint, run_import, tmp_path
):
    assert run_import(make_checkpoint("masked_lm")) == 0
    model, variables = load_model(tmp_path)
    pair, all_positions = make_text(reference, "pair"), np.tile(np.arange(14), (3, 1))
    token_logits, _ = model.apply(variables, MaskedLMInputs(pair, None))
    assert_close_except_padding(token_logits, reference["tlm/word_logits"], pair)

    masked_inputs = MaskedLMInputs(
        pair,
        all_positions,
        make_regions(reference),
        all_positions[:, :5],
        reference["regions/masked"],
    )
    token_logits, label_logits = model.apply(variables, masked_inputs)
    assert_close_except_padding(token_logits, reference["vtlm/word_logits"], pair)
    np.testing.assert_allclose(label_logits, reference["vtlm/label_logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["nmt", "mmt"])
def test_import_matches_reference_translation_logits(
    reference, make_checkpoint, run_import, tmp_path, architecture
):
    assert run_import(make_checkpoint(architecture, prefix="module.")) == 0
    model, variables = load_model(tmp_path)
    batch = Batch(
        make_text(reference, "source", 1),
        make_text(reference, "target", 0),
        make_regions(reference),
    )
    assert_close_except_padding(
        model.apply(variables, batch), reference[f"{architecture}/logits"], batch.target
    )


@pytest.mark.parametrize(
    ("architecture", "without"),
    [("masked_lm", "?"), ("nmt", "?"), ("mmt", "?"), ("mmt", "encodings.linear.bias")],
)
def test_import_then_export_returns_every_tensor(
    torch, make_checkpoint, run_import, real_data, tmp_path, architecture, without
):
    before = make_checkpoint(architecture, without=without)
    assert run_import(before) == 0
    assert (
        main(["export", f"--model={tmp_path}/model", f"--output={tmp_path}/out", "--format=vtlm"])
        == 0
    )
    after = torch.load(tmp_path / "out/checkpoint.pth", weights_only=True)
    for entry in ("model", "encoder", "decoder"):
        torch.testing.assert_close(after.get(entry), before.get(entry), rtol=0, atol=0)
    assert after["dico_id2word"] == before["dico_id2word"]
    assert (tmp_path / "out/bpe.codes").read_text() == (real_data / "vtlm/bpe50k.codes").read_text()


def test_import_rejects_missing_weights_extra_weights_and_code(
    torch, make_checkpoint, run_import, tmp_path, capsys
):
    class CreateDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    extra = make_checkpoint("masked_lm")
    extra["model"]["layer_norm_vis.weight"] = torch.ones(32)
    for content, message in (
        (make_checkpoint("nmt", without="ffns.1.lin2.bias"), "lacks 2 weights"),
        (extra, "1 unexpected weights (encoder.layer_norm_vis.weight)"),
        (make_checkpoint("nmt") | {"epoch": CreateDirectory()}, "rejected"),
        ({"weights": 1}, "not a VTLM checkpoint"),
    ):
        assert run_import(content) == 2
        assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["vtlm.pth"]


def test_vtlm_tokenizer_lowercases_strips_accents_and_uses_vocabulary(real_data, vocabulary):
    tokenizer = VTLMTokenizer.from_codes(real_data / "vtlm/bpe50k.codes", vocabulary, {})
    assert len(tokenizer) == 49_209
    (ids,) = tokenizer.encode(["Zwei „Männer“ stehen auf der Straßenbahnhaltestellenbank."], "de")
    assert [vocabulary[n] for n in ids[:7]] == ["zwei", '"', "manner", '"', "stehen", "auf", "der"]
    assert vocabulary[ids[7]].endswith("@@")
    assert (
        tokenizer.decode(ids, "de") == 'zwei "manner" stehen auf der straßenbahnhaltestellenbank.'
    )


def test_imported_model_supports_translate_analyze_and_fine_tuning(
    make_checkpoint, run_import, corpus, tmp_path
):
    assert run_import(make_checkpoint("nmt")) == 0
    assert Translator.load(tmp_path / "model", beam=1).translate(["The man.", ""])[0]
    assert main(["analyze", f"--model={tmp_path}/model", f"--data={corpus}"]) == 0
    shape = ("model.layers=2", "model.heads=4", "model.feed_forward=128", "train.max_steps=1")
    assert (
        tiny.run_train(
            "tlm:paper", corpus, tmp_path / "run", f"finetune.init={tmp_path}/model", *shape
        )
        == 0
    )
    assert json.loads((tmp_path / "run/model/model.json").read_text())["vocabulary"] == "vtlm"


def test_legacy_import_and_export_keep_region_count_and_dropout(
    torch, make_checkpoint, run_import, tmp_path
):
    content = make_checkpoint("mmt")
    flags = {"num_of_regions": 4, "dropout": 0.4, "attention_dropout": 0.2, "visual_dropout": 0.3}
    content["params"] |= flags
    assert run_import(content, _use_new_zipfile_serialization=False) == 0
    metadata = TrainedModel.load(tmp_path / "model").metadata
    assert (metadata.model.features.regions, metadata.dropout) == (4, DropoutRates(0.4, 0.2, 0.3))
    export_flags = [f"--model={tmp_path}/model", f"--output={tmp_path}/out", "--format=vtlm"]
    assert main(["export", *export_flags]) == 0
    exported = torch.load(tmp_path / "out/checkpoint.pth", weights_only=True)
    assert flags.items() <= exported["params"].items()
    torch.testing.assert_close(exported["decoder"], content["decoder"], rtol=0, atol=0)
