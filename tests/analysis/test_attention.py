"""Word and decoder attention, on architectures that a plugin might define."""

import dataclasses

import jax
import jax.numpy as jnp
import lxml.html
import msgspec
import numpy as np
import pytest

from tests import tiny
from vgmt_jax.analysis.decoder_attention import compute_visual_fractions
from vgmt_jax.analysis.inputs import NotApplicableError, load_inputs
from vgmt_jax.analysis.request import AnalysisRequest
from vgmt_jax.analysis.word_attention import analyze_word_attention
from vgmt_jax.errors import UserError
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.attention_maps import record_region_attention, record_target_region_attention
from vgmt_jax.models.base import TranslationModel
from vgmt_jax.models.layers import DecoderLayer, Linear, masked_mean
from vgmt_jax.models.transformer import Decoder, States
from vgmt_jax.registry import ARCHITECTURES
from vgmt_jax.report.write import write_report


class PooledModel(TranslationModel):
    """The model of docs/plugins.md, with its one visual position on either side of the text."""

    visual_first: bool = True
    sees_pictures = True

    def setup(self):
        super().setup()
        self.projector = Linear(self.spec.transformer.width)

    def encode(self, source, regions, rng):
        text = self.encoder(self.embed(source, rng), rng)
        pooled = self.projector(masked_mean(regions.features.astype(jnp.float32), regions.mask))
        visual = States(pooled[:, None], regions.mask.any(axis=1, keepdims=True).astype(jnp.int32))
        return visual.followed_by(text) if self.visual_first else text.followed_by(visual)


class UnrecordedLayer(DecoderLayer):
    """Computes what `DecoderLayer` does, but records no attention weights."""

    def __call__(self, *arguments):
        if self.is_initializing():
            return super().__call__(*arguments)
        layer = DecoderLayer(self.settings, parent=None)
        return layer.apply({"params": self.variables["params"]}, *arguments)


class UnrecordedDecoder(Decoder):
    layer_type = UnrecordedLayer


class RecordingModel(PooledModel):
    """Records one layer and one head, in which each token's weights are its token id."""

    decoder_type = UnrecordedDecoder

    def encode(self, source, regions, rng):
        weights = source.tokens[:, None, :, None] * regions.mask[:, None, None, :]
        record_region_attention(self, weights.astype(jnp.float32))
        return super().encode(source, regions, rng)


class TargetRecordingModel(PooledModel):
    """Each target position's weights are the id of the token that it predicts."""

    def run_attention_layers(self, batch):
        labels = jnp.roll(batch.target.tokens, -1, axis=1)
        weights = labels[:, None, :, None] * batch.regions.mask[:, None, None, :]
        record_target_region_attention(self, weights.astype(jnp.float32))
        return super().run_attention_layers(batch)


def replace_architecture(trained, model_type, monkeypatch):
    """Returns the model with another architecture, and random weights."""
    monkeypatch.setitem(ARCHITECTURES._classes, "custom", model_type)
    spec = msgspec.structs.replace(trained.metadata.model, architecture="custom")
    return dataclasses.replace(
        trained,
        metadata=msgspec.structs.replace(trained.metadata, model=spec),
        variables=tiny.make_random_variables(build_model(spec)),
    )


@pytest.mark.parametrize("visual_first", [True, False])
def test_compute_visual_fractions_of_uniform_attention_counts_memory_positions(visual_first):
    model = PooledModel(tiny.build_tiny_model("mmt")[0].spec, visual_first)
    batch = tiny.make_batch()
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), model.get_variable_shapes())
    by_layer, uniform = compute_visual_fractions(model, zeros, batch)
    expected = 1 / (1 + (batch.source.segments > 0).sum(axis=1))
    tiny.assert_close(uniform, expected)
    tiny.assert_close(by_layer, np.tile(expected[:, None], 2))


def test_word_attention_is_not_applicable_if_model_records_none(vtlm_run, corpus, monkeypatch):
    trained = replace_architecture(TrainedModel.load(vtlm_run / "model"), PooledModel, monkeypatch)
    inputs = load_inputs(trained, AnalysisRequest(str(corpus), str(corpus / "features")))
    with pytest.raises(NotApplicableError, match="records no attention"):
        analyze_word_attention(inputs)


def test_word_attention_of_decoder_is_from_aligned_reference_words(
    vtlm_run, corpus, read_split, monkeypatch
):
    trained = TrainedModel.load(vtlm_run / "model")
    trained = replace_architecture(trained, TargetRecordingModel, monkeypatch)
    request = AnalysisRequest(str(corpus), str(corpus / "features"), split="train")
    with pytest.raises(UserError, match="the word 'horse' and 'zebra'"):
        analyze_word_attention(load_inputs(trained, request.apply_options({"word": "horse,zebra"})))
    attention = analyze_word_attention(
        load_inputs(trained, request.apply_options({"word": "horse"}))
    )
    assert attention.word == "Pferd"
    assert attention.target == read_split("train").target[attention.line_number - 1]
    prefix = attention.target.rpartition("Pferd")[0]
    prefix_ids, token_ids = trained.tokenizer.encode([prefix.strip(), attention.target], "de")
    assert set(attention.weights[0][0]) == {token_ids[len(prefix_ids)]}


def test_report_shows_recorded_attention_of_model_with_custom_decoder_layer(
    vtlm_run, read_split, tmp_path, monkeypatch
):
    run_directory = vtlm_run.copy(tmp_path / "run")
    trained = TrainedModel.load(vtlm_run / "model")
    trained = replace_architecture(trained, RecordingModel, monkeypatch)
    trained.save(run_directory / "model")
    split = read_split("test")
    first_word, word = split.source[0].split()[:2]
    (run,) = write_report(
        run_directory, tmp_path / "report.html", line=1, word=f"{word},{first_word}"
    )

    (preceding_ids, token_ids) = trained.tokenizer.encode(
        [split.source[0].split()[0], split.source[0]], "en"
    )
    num_regions = split.store.lookup(split.image_indices[:1]).mask.sum()
    expected = [[[token_ids[len(preceding_ids)]] * num_regions]]
    assert run.findings.word_attention.weights == expected
    (other,) = run.findings.word_attention.other_words
    assert other.word.lower() == first_word.lower()
    assert other.weights != expected
    assert list(run.training_loss)[-1] == run.steps
    assert "record no cross-attention" in run.analysis.not_run["decoder_attention"]
    page = lxml.html.parse(tmp_path / "report.html").getroot()
    _, section = page.find_class("word-attention")
    assert f"“{word}” in layer 1" in section.text_content()
    assert section.find(".//img").get("src").startswith("data:image/jpeg")
