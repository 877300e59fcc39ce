"""`Translator.attention` and `token_log_probs`, against the model applied to one unpadded pair."""

import jax
import numpy as np
import pytest
import scipy.special

from tests import tiny
from vgmt_jax import Translator
from vgmt_jax.data.examples import RaggedTokens, collate
from vgmt_jax.data.feature_store import Picture
from vgmt_jax.data.records import Batch
from vgmt_jax.errors import UserError
from vgmt_jax.tokenization.tokenizer import EOS

SOURCE, TARGET, REGION_COUNT = "A man sees a dog.", "Ein Bogen sieht einen Ball.", 3


@pytest.fixture(scope="module")
def regions(sample_store):
    return jax.tree.map(lambda field: field[:, :REGION_COUNT], sample_store.lookup([0]))


@pytest.fixture(scope="module")
def inputs(regions):
    """The pair, after a longer one and a blank one. Its image has fewer regions than the model."""
    image = Picture("", *(field[0] for field in regions[:4]))
    return [f"{SOURCE} {SOURCE}", "", SOURCE], [TARGET] * 3, [image] * 3


@pytest.fixture(scope="module")
def reference(mmt_translator, regions):
    """Returns the logits [target_length, vocabulary] and Flax's intermediates."""
    encode = mmt_translator.tokenizer.encode
    source = RaggedTokens.from_token_ids(encode([SOURCE], "en"), tiny.ENGLISH)
    target = RaggedTokens.from_token_ids(encode([TARGET], "de"), tiny.GERMAN).drop_final_eos()
    sides = (collate([side], np.array([[0]]), side.lengths[0]) for side in (source, target))

    @jax.jit
    def apply(variables, batch):
        return mmt_translator.model.apply(variables, batch, mutable=["intermediates"])

    logits, state = apply(mmt_translator.trained.variables, Batch(*sides, regions))
    return np.asarray(logits[0]), state["intermediates"]


def test_token_log_probs_equal_log_softmax_and_sum_to_score(mmt_translator, inputs, reference):
    _, blank, (tokens, log_probs) = mmt_translator.token_log_probs(*inputs)
    labels = [*mmt_translator.tokenizer.encode([TARGET], "de")[0], EOS]
    expected = scipy.special.log_softmax(reference[0], axis=-1)[np.arange(len(labels)), labels]
    np.testing.assert_allclose(log_probs, expected, atol=1e-5)
    assert "".join(tokens) == f" {TARGET}</s>".replace(" ", "▁")
    assert log_probs.sum() / len(tokens) == pytest.approx(mmt_translator.score(*inputs)[2])
    assert blank is None
    with pytest.raises(UserError, match="2 translations for 3 sentences"):
        mmt_translator.token_log_probs(inputs[0], inputs[1][:2], inputs[2])


def test_attention_equals_unpadded_weights(mmt_translator, inputs, regions, reference):
    _, blank, attention = mmt_translator.attention(*inputs)
    assert blank is None
    (encoder,) = reference[1]["encoder"]["layers_0"]["self_attention"]["weights"]
    (cross,) = reference[1]["decoder"]["layers_0"]["cross_attention"]["weights"]
    tiny.assert_close(attention.encoder.weights, encoder)
    tiny.assert_close(attention.cross.weights, cross)
    tiny.assert_close(attention.regions.weights, encoder[..., REGION_COUNT:, :REGION_COUNT])

    _, source_labels, region_labels = attention.regions
    first_class = mmt_translator.metadata.model.features.labels[regions.labels[0, 0]]
    assert region_labels[0] == f"<region 0: {first_class}>"
    assert "".join(source_labels) == f"</s> {SOURCE}</s>".replace(" ", "▁")
    assert "".join(attention.cross.query_labels) == f" {TARGET}</s>".replace(" ", "▁")
    assert attention.cross.key_labels == region_labels + source_labels
    assert attention.encoder.query_labels == attention.encoder.key_labels
    assert attention.encoder.key_labels == attention.cross.key_labels


def test_attention_defaults_to_own_translation(mmt_translator, inputs):
    sentences, images = inputs[0][2:], inputs[2][2:]
    (attention,) = mmt_translator.attention(sentences, images=images)
    assert [attention.translation] == mmt_translator.translate(sentences, images)
    assert mmt_translator.attention([], images=[]) == []


@pytest.mark.parametrize("architecture", ["imagit", "gated_fusion", "multimodal_attention"])
def test_attention_labels_every_attended_key(samples, architecture, inputs):
    attention = Translator.load(samples / architecture).attention(*inputs)[2]
    for weights, query_labels, key_labels in filter(None, attention[1:3]):
        assert weights.shape[2:] == (len(query_labels), len(key_labels))
        np.testing.assert_allclose(weights.sum(axis=-1), 1, atol=1e-5)
        assert "".join(key_labels).endswith(f"</s> {SOURCE}</s>".replace(" ", "▁"))
    assert attention.cross is not None


def test_attention_rejects_ensemble(samples):
    with pytest.raises(UserError, match="not an ensemble of 2"):
        Translator.load(samples / "mmt", samples / "mmt").attention([SOURCE])
