import re
import subprocess
import sys

import jax
import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from vgmt_jax import Translator
from vgmt_jax.main import main
from vgmt_jax.model_io import ModelMetadata, TrainedModel
from vgmt_jax.models.architectures import build_model
from vgmt_jax.settings import SearchSettings
from vgmt_jax.text_files import normalize_text
from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer
from vgmt_jax.tokenization.tokenizer import EOS

pytestmark = pytest.mark.slow

PAPER_SETTINGS = {
    "norm": "post",
    "norm_epsilon": 1e-12,
    "share_embeddings": False,
    "feed_forward": 64,
}
SHAPES = {"default": {}, "bart": {"norm": "post", "activation": "relu"}, "paper": PAPER_SETTINGS}
WITHOUT_JAX = (
    "import sys; sys.modules.update(jax=None, flax=None, vgmt_jax=None, sentencepiece=None)\n"
)


def make_random_model(architecture, shape, tokenizer=None, max_positions=512, **options):
    spec = tiny.build_tiny_model(architecture, **options)[0].spec
    spec = msgspec.structs.replace(
        spec,
        transformer=msgspec.structs.replace(
            spec.transformer, max_positions=max_positions, **SHAPES[shape]
        ),
        vocabulary_size=len(tokenizer) if tokenizer else tiny.VOCABULARY,
        features=None if architecture == "nmt" else spec.features,
    )
    metadata = ModelMetadata(source="en", target="de", search=SearchSettings(2), model=spec)
    return TrainedModel(metadata, tokenizer, tiny.make_random_variables(build_model(spec)))


def run_export(model, output, *flags):
    return main(["export", f"--model={model}", f"--output={output}", *flags])


@pytest.mark.parametrize(
    ("architecture", "shape", "options"),
    [
        *(("nmt", shape, {}) for shape in SHAPES),
        *(
            (name, shape, {})
            for name in ("mmt", "multimodal_attention", "masked_lm")
            for shape in ("default", "paper")
        ),
        ("gated_fusion", "default", {}),
        ("selective_attention", "default", {}),
        ("doubly_attentive", "paper", {}),
        ("imagit", "default", {}),
        ("imagit", "paper", {"up_blocks": 1, "pool": 2}),
    ],
)
def test_torch_model_matches_jax_logits_and_gradients(architecture, shape, options):
    import torch

    from vgmt_jax.pytorch.port_weights import convert_weights
    from vgmt_jax.pytorch.transformers_export import make_torch_inputs
    from vgmt_jax.pytorch.transformers_models import convert_to_torch

    trained = make_random_model(architecture, shape, **options)
    model, joined = build_model(trained.metadata.model), architecture == "masked_lm"
    batch = tiny.make_batch(4, joined=joined, has_images=architecture != "nmt")
    is_token = (batch.target or batch.source).segments > 0
    weights = (
        np.random.default_rng(0).normal(size=(*is_token.shape, tiny.VOCABULARY))
        * is_token[..., None]
        / 10
    )

    def compute_loss(params):
        variables = trained.variables | {"params": params}
        logits = model.apply(variables, batch, method="compute_logits")
        return (logits * weights).sum(), logits

    grads, logits = jax.jit(jax.grad(compute_loss, has_aux=True))(trained.variables["params"])
    torch_model = convert_to_torch(trained.metadata, trained.variables)
    torch_logits = torch_model(**make_torch_inputs(batch)).logits
    (torch_logits * torch.tensor(weights)).sum().backward()
    tiny.assert_close(torch_logits.detach().numpy()[is_token], logits[is_token], 1e-4)

    if joined:  # the port has the regions' language embedding as a separate weight
        torch_model.languages.weight.grad[2] = torch_model.regions.language.grad
    else:  # conversion adds the language embedding to the positions, which is wrong for gradients
        for stack in ("encoder", "decoder"):
            languages = grads[stack]["languages"]
            languages["embedding"] = languages["embedding"].at[:2].set(0)
    expected = convert_weights(trained.metadata, {"params": grads}, torch_model.state_dict().keys())
    for name, weight in torch_model.named_parameters():
        actual = torch.zeros_like(weight) if weight.grad is None else weight.grad
        np.testing.assert_allclose(actual, expected[name], atol=1e-4, rtol=1e-4, err_msg=name)


@pytest.fixture(scope="module")
def tokenizer(text_run):
    return SentencePieceTokenizer.load(text_run / "model/vocabulary.model")


def test_exported_tokenizer_matches_sentencepiece(tokenizer):
    from vgmt_jax.pytorch.transformers_tokenizer import make_tokenizer

    hf_tokenizer = make_tokenizer(tokenizer, 512)
    fragments = [
        "ein",
        "Ein",
        "e",
        "n",
        "Lehrer",
        "in",
        " ",
        "\t",
        "\u00a0",
        ".",
        "ü",
        "u\u0308",
        "犬",
        "</s>",
        "ss",
    ]

    @given(st.lists(st.sampled_from(fragments)).map("".join))
    def check(text):
        (ids,) = tokenizer.encode([text], "de")
        assert hf_tokenizer(text)["input_ids"] == [EOS, *ids, EOS]
        assert hf_tokenizer(text_target=text)["input_ids"] == [*ids, EOS]
        assert hf_tokenizer.decode([EOS, *ids, EOS], skip_special_tokens=True) == normalize_text(
            text
        )

    check()


def test_model_card_example_runs_without_jax(
    text_run, vtlm_run, imagit_run, tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    make_random_model("masked_lm", "paper", tokenizer).save(tmp_path / "paper")
    models = [
        text_run / "model",
        vtlm_run / "model",
        vtlm_run / "pretrain",
        imagit_run / "model",
        tmp_path / "paper",
    ]
    program = WITHOUT_JAX + "import os\n"
    for index, model in enumerate(models):
        assert run_export(model, tmp_path / str(index)) == 0
        (example,) = re.findall(
            r"```python\n(.*?)```", (tmp_path / f"{index}/README.md").read_text(), re.S
        )
        program += f"os.chdir({str(tmp_path / str(index))!r})\n{example}"
        program += "print('class', type(model).__name__)\n"
    stdout = subprocess.check_output(
        [sys.executable, "-c", program], text=True, stdin=subprocess.DEVNULL
    )
    assert re.findall(r"class (\w+)", stdout) == [
        "MBartForConditionalGeneration",
        "VgmtVisualTranslator",
        "VgmtMaskedLM",
        "VgmtImagiT",
        "XLMWithLMHeadModel",
    ]
    assert "| test | 12 |" in (tmp_path / "0/README.md").read_text()


@pytest.mark.parametrize(
    ("architecture", "shape"), [("nmt", "default"), ("nmt", "paper"), ("imagit", "default")]
)
def test_generate_and_ctranslate2_match_jax_greedy_search(
    tokenizer, corpus, tmp_path, architecture, shape
):
    import ctranslate2
    import sentencepiece

    from vgmt_jax.pytorch.transformers_models import convert_to_torch
    from vgmt_jax.pytorch.transformers_tokenizer import make_tokenizer

    trained = make_random_model(architecture, shape, tokenizer)
    sentences = ["A cat.", *(corpus / "test.en").read_text().splitlines()[:3]]
    hypotheses = Translator(trained, search=SearchSettings(1))._search(
        tokenizer.encode(sentences, "en"), None, None, 1
    )
    expected = [best.token_ids for (best,) in hypotheses]
    inputs = make_tokenizer(tokenizer, 512)(sentences, padding=True, return_tensors="pt")
    generated = convert_to_torch(trained.metadata, trained.variables).generate(
        **inputs, num_beams=1, max_new_tokens=8
    )
    assert generated[:, 1:].tolist() == [ids[:8] for ids in expected]
    if architecture == "nmt":
        trained.save(tmp_path / "model")
        assert run_export(tmp_path / "model", tmp_path / "out", "--format=ctranslate2") == 0
        (file,) = (tmp_path / "out").glob("*.model")
        processor = sentencepiece.SentencePieceProcessor(str(file))
        results = ctranslate2.Translator(str(tmp_path / "out")).translate_batch(
            processor.encode(sentences, out_type=str), beam_size=1, max_decoding_length=8
        )
        assert [processor.piece_to_id(result.hypotheses[0]) for result in results] == [
            ids[:8] for ids in expected
        ]


def test_vtlm_export_has_all_reference_keys(tokenizer, real_data, tmp_path):
    import torch

    make_random_model("mmt", "paper", tokenizer).save(tmp_path / "model")
    assert run_export(tmp_path / "model", tmp_path / "out", "--format=vtlm") == 0
    checkpoint = torch.load(tmp_path / "out/checkpoint.pth", weights_only=True)
    keys = {f"{stack}/{key}" for stack in ("encoder", "decoder") for key in checkpoint[stack]}
    assert keys == {key for key in np.load(real_data / "vtlm/outputs.npz") if "coder/" in key}
    assert "model" not in checkpoint


def test_export_names_a_supported_format_on_rejection(vtlm_run, tmp_path, capsys):
    for name, reason in (("ctranslate2", "text-only"), ("vtlm", "post-norm")):
        assert run_export(vtlm_run / "model", tmp_path / "out", f"--format={name}") == 2
        assert re.search(f"{reason}.*use --format=transformers", capsys.readouterr().err)
    assert not list(tmp_path.iterdir())


def test_export_keeps_existing_output_on_failure(text_run, tmp_path, capsys, monkeypatch):
    model, output = text_run / "model", tmp_path / "out"
    assert run_export(model, output, "--format=ctranslate2") == 0
    assert run_export(model, output) == 2
    assert run_export(model, model, "--overwrite") == 2
    monkeypatch.setattr(
        "vgmt_jax.pytorch.weight_names.fold_language",
        lambda weights, stack, _: weights[f"{stack}/positions/embedding"],
    )
    assert run_export(model, output, "--format=ctranslate2", "--overwrite") == 2
    assert "differs from the model" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [output]
    assert (output / "model.bin").exists()
