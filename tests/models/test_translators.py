"""Properties of every registered architecture that translates."""

import functools

import jax
import numpy as np
import pytest

from tests import tiny
from vgmt_jax.data.records import DecodeInputs
from vgmt_jax.models.architectures import get_architecture
from vgmt_jax.objectives.image_dropout import ImageDropout
from vgmt_jax.objectives.translation import TranslationLoss
from vgmt_jax.registry import ARCHITECTURES

TRANSLATORS = [name for name in ARCHITECTURES.list_names() if get_architecture(name).translates]


@functools.cache
def jit_model(model):
    return jax.jit(model.apply)


def compute_logits(model, variables, batch):
    return np.asarray(jit_model(model)(variables, batch))


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("architecture", TRANSLATORS)
def test_decode_step_equals_teacher_forcing(architecture, norm):
    model, variables = tiny.build_tiny_model(architecture, norm)
    batch = tiny.make_batch()
    expected = compute_logits(model, variables, batch)
    batch_size, length = batch.target.tokens.shape

    @jax.jit
    def prefill(variables, source, regions):
        return (
            model.bind(variables).build_cross_attention_cache(source, regions).pad_to_multiple(16)
        )

    @jax.jit
    def decode_step(variables, *inputs):
        x, cache = model.bind(variables).decode_step(*inputs)
        return model.bind(variables).get_output_layer()(x), cache

    memory = prefill(variables, batch.source, batch.regions)
    cache = model.init_cache(batch_size, length)
    indices = np.random.default_rng(0).permuted(np.tile(np.arange(length), (batch_size, 1)), axis=1)
    for position in range(length):
        is_written = indices[:, : position + 1, None] == np.arange(length)
        step = DecodeInputs(
            batch.target.tokens[:, [position]],
            np.full(batch_size, position),
            indices[:, [position]],
            is_written.any(axis=1, keepdims=True),
        )
        actual, cache = decode_step(variables, step, tiny.GERMAN, memory, cache)
        is_token = batch.target.segments[:, position] > 0
        tiny.assert_close(actual[is_token, 0], expected[is_token, position])


@pytest.mark.parametrize("architecture", TRANSLATORS)
def test_logits_ignore_padding(architecture):
    model, variables = tiny.build_tiny_model(architecture)
    batch = tiny.make_batch(4)
    padded = tiny.make_batch(4, length=14, slots=[[0], [1], [2], [3], [-1]])
    features = np.where(padded.regions.mask[..., None], padded.regions.features, 9)
    padded = padded._replace(regions=padded.regions._replace(features=features))
    is_token = batch.target.segments > 0
    actual = compute_logits(model, variables, padded)
    assert np.isfinite(actual).all()
    tiny.assert_close(actual[:4, :10][is_token], compute_logits(model, variables, batch)[is_token])


@pytest.mark.parametrize("architecture", TRANSLATORS)
def test_logits_depend_on_images_only_if_declared(architecture):
    model, variables = tiny.build_tiny_model(architecture)
    batch = tiny.make_batch()
    other_batch = batch._replace(regions=tiny.make_regions(8, seed=1))
    logits, other_logits = (compute_logits(model, variables, b) for b in (batch, other_batch))
    assert np.allclose(logits, other_logits) != model.sees_pictures


@pytest.mark.parametrize(
    "architecture", [name for name in TRANSLATORS if get_architecture(name).sees_pictures]
)
def test_logits_with_a_dropped_image_equal_those_without_regions(architecture):
    model, variables = tiny.build_tiny_model(architecture)
    batch = tiny.make_batch()
    regions, is_kept = ImageDropout(0.5, 0.0)(batch.regions, tiny.make_rng(8))
    assert 0 < is_kept.sum() < 8
    expected = np.where(
        is_kept[:, None, None],
        compute_logits(model, variables, batch),
        compute_logits(model, variables, batch._replace(regions=None)),
    )
    actual = compute_logits(model, variables, batch._replace(regions=regions))
    is_token = batch.target.segments > 0
    tiny.assert_close(actual[is_token], expected[is_token])


@pytest.mark.parametrize(
    "architecture", [name for name in TRANSLATORS if get_architecture(name).supports_packing]
)
def test_packing_preserves_loss_and_gradients(architecture):
    model, variables = tiny.build_tiny_model(architecture)

    @jax.jit
    @jax.value_and_grad
    def compute_loss(variables, batch):
        rng = tiny.make_rng(len(batch.source.tokens))
        output = TranslationLoss(model, 0.1)(variables, batch, rng)
        return output.metrics["translation_loss"].compute()

    packed = tiny.make_batch(6, length=27, slots=[[4, 0, 2], [5, -1, -1], [1, 3, -1]])
    tiny.assert_close(
        compute_loss(variables, packed._replace(regions=None)),
        compute_loss(variables, tiny.make_batch(6)._replace(regions=None)),
    )
