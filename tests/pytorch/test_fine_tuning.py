"""Tests of an export in a user's own generation and training code."""

import dataclasses
import inspect
import json
from pathlib import Path

import msgspec
import pytest

from tests import tiny
from tests.pytorch.test_export import make_random_model, run_export
from vgmt_jax.models.noise import DropoutRates
from vgmt_jax.tokenization.tokenizer import EOS

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"


def build_torch_model(architecture, shape, rates):
    from vgmt_jax.pytorch.transformers_models import convert_to_torch, convert_to_xlm

    jax_architecture = "masked_lm" if architecture == "xlm" else architecture
    trained = make_random_model(jax_architecture, shape, max_positions=24)
    convert = convert_to_xlm if architecture == "xlm" else convert_to_torch
    return convert(msgspec.structs.replace(trained.metadata, dropout=rates), trained.variables)


def make_inputs(architecture):
    from vgmt_jax.pytorch.transformers_export import make_torch_inputs

    joined = architecture in ("xlm", "masked_lm")
    return make_torch_inputs(
        tiny.make_batch(4, joined=joined, has_images=architecture not in ("xlm", "nmt"))
    )


CLASSES = [
    ("nmt", "default"),
    ("nmt", "bart"),
    ("nmt", "paper"),
    ("xlm", "paper"),
    ("masked_lm", "default"),
    ("mmt", "default"),
    ("gated_fusion", "default"),
    ("multimodal_attention", "default"),
    ("imagit", "default"),
]


@pytest.mark.parametrize("shape", ["default", "paper"])
def test_generate_obeys_length_limit_of_caller(shape):
    model = build_torch_model("nmt", shape, None)
    inputs = {"input_ids": make_inputs("nmt")["input_ids"][:1, :3], "num_beams": 1}
    inputs["suppress_tokens"] = [EOS]
    assert model.generate(**inputs, max_length=4).shape[1] == 4
    assert model.generate(**inputs, max_new_tokens=4).shape[1] == 1 + 4
    assert model.generate(**inputs).shape[1] == 24


@pytest.mark.parametrize(("architecture", "shape"), CLASSES)
def test_accumulated_loss_equals_loss_of_large_batch(architecture, shape):
    """`Trainer` passes the label count of all microbatches, and adds their losses as they are."""
    import torch

    model, inputs = build_torch_model(architecture, shape, None), make_inputs(architecture)
    labels = inputs.get("decoder_input_ids", inputs["input_ids"]).clone()
    labels[0], labels[1, 2:] = -100, -100
    expected = torch.nn.functional.cross_entropy(model(**inputs).logits.mT, labels)
    inputs["labels"] = labels
    losses = [
        model(
            **{name: tensor[indices] for name, tensor in inputs.items()},
            num_items_in_batch=(labels != -100).sum(),
        ).loss
        for indices in ([0], [1], [2, 3])
    ]
    torch.testing.assert_close(sum(losses), expected)
    torch.testing.assert_close(model(**inputs).loss, expected)
    assert {"input_ids", "labels"} <= inspect.signature(model.forward).parameters.keys()


@pytest.mark.parametrize(("architecture", "shape"), CLASSES)
def test_export_applies_each_dropout_rate(architecture, shape):
    import torch

    inputs = make_inputs(architecture)

    def is_stochastic(rates, stack_name=""):
        model = build_torch_model(architecture, shape, rates)
        model.get_submodule(stack_name).train()
        return not torch.equal(model(**inputs).logits, model(**inputs).logits)

    encoder_name = {"xlm": "transformer", "masked_lm": "encoder"}.get(architecture, "model.encoder")
    assert not is_stochastic(DropoutRates())
    assert is_stochastic(DropoutRates(hidden=0.5), encoder_name)
    assert is_stochastic(DropoutRates(attention=0.5), encoder_name)
    assert is_stochastic(DropoutRates(regions=0.5)) == (architecture not in ("nmt", "xlm"))


def test_translate_export_splits_lines_as_recorded(tmp_path):
    from tools.translate_export import split_lines

    (tmp_path / "vgmt_export.json").write_text('{"source": "en", "max_sentences": 1}')
    lines = ["A dog runs.  Two men cook.", " "]
    assert split_lines(tmp_path, lines) == [["A dog runs.", "Two men cook."], []]


def test_export_reads_dropout_of_version_1_model_from_run(tmp_path):
    assert run_export(FIXTURES / "imagit_run/model", tmp_path / "out") == 0
    config = json.loads((tmp_path / "out/config.json").read_text())
    rates = [config[key] for key in ("dropout", "attention_dropout", "region_dropout")]
    assert rates == [0.15, 0, 0.15]


def test_stock_export_loads_with_and_without_remote_code(tmp_path, monkeypatch):
    import transformers

    from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.syspath_prepend(tmp_path / "hf")
    trained = make_random_model(
        "nmt", "default", SentencePieceTokenizer.load(FIXTURES / "mmt/vocabulary.model")
    )
    metadata = msgspec.structs.replace(trained.metadata, dropout=DropoutRates(0.3, 0.2))
    dataclasses.replace(trained, metadata=metadata).save(tmp_path / "model")
    scores = {"sentences": 9, "bleu": 1.0, "bleu_tokenized": 2.0, "chrf": 3.0}
    overlap = {"train_overlap": {"pairs": 4, "sources": 5, "targets": 6}}
    (tmp_path / "results.json").write_text(json.dumps({"val": scores, "test": scores | overlap}))
    assert run_export(tmp_path / "model", tmp_path / "out") == 0
    assert "| 3.0 | 4 pairs, 5 sources, 6 targets |" in (tmp_path / "out/README.md").read_text()

    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    model, stock = load(tmp_path / "out", trust_remote_code=True), load(tmp_path / "out")
    assert type(stock) is transformers.MBartForConditionalGeneration
    assert (stock.config.dropout, stock.config.attention_dropout) == (0.3, 0.2)
    inputs = make_inputs("nmt")
    inputs["labels"] = inputs["decoder_input_ids"]
    loss = model(**inputs, num_items_in_batch=2 * inputs["labels"].numel()).loss
    assert loss.item() == pytest.approx(stock(**inputs).loss.item() / 2)
