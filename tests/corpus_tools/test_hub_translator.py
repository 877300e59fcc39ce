"""Tests with tiny, randomly initialized instances of the transformers classes."""

import io
import json

import pytest
import sentencepiece

from vgmt_jax.errors import UserError

pytestmark = pytest.mark.slow

SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]
TOKENS = ["▁", *"abcdefghijklmnopqrstuvwxyzAT."]


def create_tokenizer(directory, family, target):
    import transformers

    extra_tokens = [">>fra<<", ">>deu<<"] if target == "mul" else []
    vocabulary = {
        token: index for index, token in enumerate(SPECIAL_TOKENS + TOKENS + extra_tokens)
    }
    if family == "Nllb":
        return transformers.NllbTokenizer(vocab=vocabulary, merges=[], src_lang="ron_Latn")
    if family.startswith("MBart"):
        scored_tokens = [(token, -1.0) for token in vocabulary]
        return getattr(transformers, f"{family}Tokenizer")(vocab=scored_tokens)
    vocabulary_path, model_path = str(directory / "input.json"), str(directory / "input.model")
    (directory / "input.json").write_text(json.dumps(vocabulary))
    if family == "FSMT":
        (directory / "input.model").write_text("")
        paths = vocabulary_path, vocabulary_path, model_path
        return transformers.FSMTTokenizer(["en", target], *paths)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["A dog runs. Two men cook."]),
        model_writer=model,
        model_type="char",
        minloglevel=2,
    )
    (directory / "input.model").write_bytes(model.getvalue())
    if family == "M2M100":
        return transformers.M2M100Tokenizer(vocabulary_path, model_path, src_lang="ro")
    return transformers.MarianTokenizer(
        model_path, model_path, vocabulary_path, source_lang="en", target_lang=target
    )


def save_model(directory, family, target):
    import transformers

    tokenizer = create_tokenizer(directory, family, target)
    name = {"Nllb": "M2M100", "MBart50": "MBart"}.get(family, family)
    options = {"d_model": 8, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
    for side in ("encoder", "decoder"):
        options |= {f"{side}_layers": 1, f"{side}_attention_heads": 1, f"{side}_ffn_dim": 8}
    if family == "FSMT":
        options |= {"langs": ["en", target], "src_vocab_size": 300, "tgt_vocab_size": 300}
    else:
        options["vocab_size"] = 300
    config = getattr(transformers, f"{name}Config")(**options)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if family.startswith("MBart") and target:
        key = "decoder_start_token_id" if family == "MBart" else "forced_bos_token_id"
        setattr(model.generation_config, key, tokenizer.lang_code_to_id[target])
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize(
    ("family", "model_target", "source_token", "target_token"),
    [
        ("Nllb", "", "eng_Latn", "deu_Latn"),
        ("M2M100", "", "__en__", "__de__"),
        ("MBart", "de_DE", "en_XX", "de_DE"),
        ("MBart50", "de_DE", "en_XX", "de_DE"),
        ("Marian", "mul", ">>deu<<", "</s>"),
        ("Marian", "de", "</s>", "</s>"),
        ("FSMT", "de", "</s>", "</s>"),
    ],
)
def test_hub_translator_selects_the_languages_and_translates_every_sentence(
    tmp_path, monkeypatch, family, model_target, source_token, target_token
):
    from vgmt_jax.corpus_tools.hub_translator import HubTranslator

    translator = HubTranslator(save_model(tmp_path, family, model_target), "en", "de", 1)
    tokenizer, generate, calls = translator._tokenizer, translator._model.generate, []

    def record_call(**options):
        calls.append((options["input_ids"].tolist(), generate(**options)))
        return calls[-1][1]

    monkeypatch.setattr(translator._model, "generate", record_call)
    monkeypatch.setattr(tokenizer, "decode", lambda *_, **options: "Satz.")
    text = ["A dog runs. Two men cook.", "A cat."]
    assert translator(text, "train.en", range(1, 3)) == ["Satz. Satz.", "Satz."]
    ((inputs, outputs),) = calls
    assert all(tokenizer.convert_tokens_to_ids(source_token) in ids for ids in inputs)
    assert all(tokenizer.convert_tokens_to_ids(target_token) in ids[:2] for ids in outputs)


@pytest.mark.parametrize(
    ("family", "model_target", "source", "target"),
    [
        ("FSMT", "ru", "en", "de"),
        ("Marian", "ru", "en", "de"),
        ("Marian", "de", "fr", "de"),
        ("Marian", "mul", "en", "cs"),
        ("Marian", None, "en", "de"),
        ("MBart", "ro_RO", "en", "de"),
        ("MBart50", "", "en", "de"),
        ("M2M100", "", "en", "zh-hant"),
        ("Nllb", "", "en", "tlh"),
    ],
)
def test_hub_translator_rejects_other_languages(tmp_path, family, model_target, source, target):
    from vgmt_jax.corpus_tools.hub_translator import HubTranslator

    with pytest.raises(UserError, match=f"does not declare that it translates {source} to"):
        HubTranslator(save_model(tmp_path, family, model_target), source, target, 1)


def test_hub_translator_leaves_transformers_settings_unchanged(tmp_path, monkeypatch):
    from transformers import logging

    from vgmt_jax.corpus_tools.hub_translator import HubTranslator

    directory = save_model(tmp_path, "Marian", "de")
    expected = logging.get_verbosity(), logging.is_progress_bar_enabled()
    translator = HubTranslator(directory, "en", "de", 1)
    monkeypatch.setattr(translator._tokenizer, "decode", lambda *_, **options: "Satz.")
    assert translator(["A cat."], "train.en", range(1, 2)) == ["Satz."]
    assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == expected


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ("zh", "zho_Hans"),
        ("zh-tw", "zho_Hant"),
        ("ko", "kor_Hang"),
        ("ar", "arb_Arab"),
        ("pt-br", "por_Latn"),
        ("fa", "pes_Arab"),
    ],
)
def test_match_tag_finds_nllb_code(requested, expected):
    from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

    from vgmt_jax.corpus_tools.hub_languages import _match_tag

    assert _match_tag(requested, FAIRSEQ_LANGUAGE_CODES) == expected
