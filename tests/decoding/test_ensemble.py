import dataclasses

import jax
import msgspec
import numpy as np
import pytest

from tests import tiny
from vgmt_jax import Translator
from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.examples import RaggedTokens, collate
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.records import Batch
from vgmt_jax.errors import UserError
from vgmt_jax.main import main
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures import build_model
from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer
from vgmt_jax.tokenization.tokenizer import EOS


def compute_mean_log_prob(members, source, target, regions):
    """Returns the mean log of the members' mean probability of each target token."""

    def collate_one(sentences):
        return collate([sentences], np.array([[0]]), sentences.lengths[0])

    decoder_inputs = RaggedTokens.from_token_ids([target], tiny.GERMAN).drop_final_eos()
    batch = Batch(
        collate_one(RaggedTokens.from_token_ids([source], tiny.ENGLISH)),
        collate_one(decoder_inputs),
        regions,
    )
    logits = [
        jax.jit(build_model(member.metadata.model).apply)(member.variables, batch)[0]
        for member in members
    ]
    probabilities = np.mean([jax.nn.softmax(array) for array in logits], axis=0)
    return np.log(probabilities[np.arange(len(target) + 1), [*target, EOS]]).mean()


def test_ensemble_of_text_and_image_models_uses_mean_probabilities(text_run, vtlm_run, corpus):
    translator = Translator.load(text_run / "model", vtlm_run / "model")
    split = Corpus(corpus, "en", "de").read("test", FeatureStore(corpus / "features"), "error")
    source, reference = (split.encode(translator.tokenizer, side)[0] for side in (0, 1))
    regions = split.store.lookup(split.image_indices[:1])
    ((best,),) = translator._search([source], split.image_indices[:1], split.store, 1)
    scored = translator.score_split(split, split.target)[0]
    for token_ids, score in (best, (reference, scored)):
        expected = compute_mean_log_prob(translator.members, source, token_ids, regions)
        assert score == pytest.approx(expected, rel=1e-4)
    with pytest.raises(UserError, match="needs images"):
        translator.translate(["A cat."])


def test_ensemble_of_same_model_twice_equals_model(text_run, corpus, capfd):
    def translate(count):
        models = [f"--model={text_run}/model"] * count
        assert main(["translate", *models, f"--input={corpus}/test.en"]) == 0
        return capfd.readouterr().out

    assert translate(2) == translate(1) != ""


def test_ensemble_rejects_members_with_different_inputs(vtlm_run, corpus, tmp_path):
    trained, replace = TrainedModel.load(vtlm_run / "model"), msgspec.structs.replace
    metadata, spec = trained.metadata, trained.metadata.model
    text = [line[::-1] for line in Corpus(corpus, "en", "de").read("train", None, "error").target]
    features = dataclasses.replace(spec.features, detector="another")
    for cause, change in {
        "languages": {"metadata": replace(metadata, source="de", target="en")},
        "vocabularies": {
            "tokenizer": SentencePieceTokenizer.learn(text * 2, len(trained.tokenizer))
        },
        "features": {"metadata": replace(metadata, model=replace(spec, features=features))},
    }.items():
        dataclasses.replace(trained, **change).save(tmp_path / "other")
        with pytest.raises(UserError, match=f"other: cannot translate together .* {cause} differ"):
            Translator.load(vtlm_run / "model", tmp_path / "other")
