import json
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from tests import tiny
from vgmt_jax import Translator
from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.examples import RaggedTokens
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.decoding.batching import make_inference_examples, map_batched
from vgmt_jax.decoding.forced import _sum_log_probs, compute_sentence_losses
from vgmt_jax.decoding.search import Search
from vgmt_jax.errors import UserError
from vgmt_jax.settings import SearchSettings


@pytest.fixture(scope="module")
def sentences(corpus):
    return (corpus / "test.en").read_text().splitlines()


@pytest.fixture(scope="module")
def names(corpus):
    return (corpus / "test.images").read_text().splitlines()


def test_translate_does_not_depend_on_batch(vtlm_run, corpus, sentences, names):
    translator, features = Translator.load(vtlm_run / "model"), corpus / "features"
    sentences, names = [*sentences, "A cat.", " ".join(sentences[:4])], [*names, *names[:2]]
    together = translator.translate(sentences, names, features)
    alone = [
        translator.translate([sentence], [name], features)[0]
        for sentence, name in zip(sentences, names, strict=True)
    ]
    assert together == alone == translator.translate(sentences[::-1], names[::-1], features)[::-1]
    assert len(set(together)) > 1


def test_nbest_scores_in_bfloat16_are_close_to_float32(text_run, sentences):
    exact, rounded = (
        [
            best.score
            for best, _ in Translator.load(text_run / "model", precision=precision).nbest(sentences)
        ]
        for precision in ("float32", "bfloat16")
    )
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.02)
    with pytest.raises(UserError, match="precision is one of"):
        Translator.load(text_run / "model", precision="int8")


def test_nbest_is_bit_identical_in_reused_slots(text_run, corpus):
    translator = Translator.load(text_run / "model")
    sentences = (corpus / "train.en").read_text().splitlines()
    alone = [translator.nbest([sentence])[0] for sentence in sentences[:12]]
    assert translator.nbest(sentences[:12] * 100) == alone * 100


def test_translate_keeps_blank_lines_aligned(text_run, sentences):
    translator = Translator.load(text_run / "model")
    (only,) = translator.translate(sentences[:1])
    assert only
    assert translator.translate(["", sentences[0], " \t"]) == ["", only, ""]
    assert translator.translate([]) == []


def test_translate_applies_missing_images_option(vtlm_run, corpus, sentences, names):
    translator, features = Translator.load(vtlm_run / "model"), corpus / "features"
    with pytest.raises(UserError, match="needs images"):
        translator.translate(sentences)
    with pytest.raises(UserError, match="11 image names for 12 sentences"):
        translator.translate(sentences, names[1:], features)
    incomplete_inputs = (sentences[:2], [names[0], "gone"], features)
    with pytest.raises(UserError, match=r"line 2: 1 of 2 images .*gone"):
        translator.translate(*incomplete_inputs)
    (first,) = translator.translate(sentences[:1], names[:1], features)
    (text_only,) = translator.translate(sentences[1:2], missing_images="text_only")
    assert translator.translate(*incomplete_inputs, missing_images="skip") == [first, ""]
    assert translator.translate(*incomplete_inputs, missing_images="text_only") == [
        first,
        text_only,
    ]


def test_load_rejects_masked_language_model(vtlm_run):
    with pytest.raises(UserError, match="needs fine-tuning"):
        Translator.load(vtlm_run / "pretrain")


def test_translate_rejects_sentence_over_max_positions(text_run):
    with pytest.raises(UserError, match="line 2: 511 tokens, but the model takes at most 510"):
        Translator.load(text_run / "model").translate(["A cat.", "cat " * 511])


def test_translate_logs_unseen_characters(text_run, caplog, monkeypatch):
    monkeypatch.setattr("vgmt_jax.decoding.text_checks.logger.handlers", [caplog.handler])
    Translator.load(text_run / "model").translate(["A cat.", "A 🐕."])
    assert "line 2 (🐕)" in caplog.text


@pytest.mark.parametrize("file", ["weights.safetensors", "vocabulary.model", "model.json"])
def test_load_rejects_truncated_file(text_run, tmp_path, file):
    path = shutil.copytree(text_run / "model", tmp_path / "model") / file
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match=f"{file}: corrupt"):
        Translator.load(tmp_path / "model")


def test_load_rejects_missing_weights(text_run, tmp_path):
    path = shutil.copytree(text_run / "model", tmp_path / "model") / "model.json"
    metadata = json.loads(path.read_text())
    metadata["model"]["transformer"]["layers"] += 1
    path.write_text(json.dumps(metadata))
    with pytest.raises(UserError, match="weights do not match"):
        Translator.load(tmp_path / "model")


def test_translator_and_training_loop_import_neither_tensorflow_nor_pytorch():
    program = (
        "import sys, vgmt_jax.training.loop; from vgmt_jax import Translator;"
        "print({'tensorflow', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_nbest_and_score_agree_with_translate_and_losses(vtlm_run, corpus, sentences, names):
    translator, features = Translator.load(vtlm_run / "model"), corpus / "features"
    inputs = ([*sentences[:3], ""], names[:4], features)
    *lists, blank = translator.nbest(*inputs)
    assert [nbest[0].text for nbest in lists] == translator.translate(*inputs)[:3]
    assert blank == []
    assert all(first.score >= second.score for first, second in lists)
    with pytest.raises(UserError, match="nbest=3 must be between 1 and beam=2"):
        translator.nbest(*inputs, count=3)

    references = (corpus / "test.de").read_text().splitlines()[:4]
    *scores, blank_score = translator.score(inputs[0], references, *inputs[1:])
    split = Corpus(corpus, "en", "de").read("test", FeatureStore(features), "error")
    assert scores == pytest.approx(-compute_sentence_losses(translator.members, split)[:3])
    assert blank_score is None


def test_search_after_cache_overflow_scores_as_forced_decoding():
    model, variables = tiny.build_tiny_model("nmt")
    source = tiny.make_sentences(6, tiny.ENGLISH, max_length=14)
    settings = SearchSettings(beam=2, length_penalty=3.0)
    hypotheses = Search((model,), settings, tiny.GERMAN, 2).run(
        [variables], make_inference_examples([[source]], None), None
    )
    assert max(len(nbest[0].token_ids) for nbest in hypotheses) > 24
    for rank in (0, 1):
        target = RaggedTokens.from_token_ids(
            [nbest[rank].token_ids for nbest in hypotheses], tiny.GERMAN
        ).drop_final_eos()
        log_probs = map_batched(
            make_inference_examples([[source], [target]], None),
            None,
            partial(_sum_log_probs, (model,)),
            [variables],
        )
        expected = np.array(log_probs) / target.lengths**3
        assert [nbest[rank].score for nbest in hypotheses] == pytest.approx(expected, rel=1e-4)
