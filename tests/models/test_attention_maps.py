import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import tiny
from vgmt_jax.errors import UserError
from vgmt_jax.models.architectures.mmt import MMTModel
from vgmt_jax.models.architectures.nmt import NMTModel
from vgmt_jax.models.attention_maps import (
    compute_attention_maps,
    record_region_attention,
    record_target_region_attention,
)
from vgmt_jax.models.layers import DecoderLayer, EncoderLayer
from vgmt_jax.models.transformer import Decoder, Encoder

BATCH = tiny.make_batch(4)


def compute_shapes(model, variables, batch):
    maps = jax.eval_shape(functools.partial(compute_attention_maps, model), variables, batch)
    return tuple(None if array is None else array.shape for array in maps[:4])


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("nmt", (None, (4, 2, 2, 10, 10), (4, 2, 2, 10, 10), (4, 10))),
        ("mmt", ((4, 2, 2, 10, 5), (4, 2, 2, 15, 15), (4, 2, 2, 10, 15), (4, 15))),
        ("multimodal_attention", (None, (4, 2, 2, 10, 10), (4, 2, 2, 10, 15), (4, 15))),
        ("masked_lm", ((4, 2, 2, 10, 5), (4, 2, 2, 15, 15), None, None)),
    ],
)
def test_compute_attention_maps_shapes(architecture, expected):
    model, variables = tiny.build_tiny_model(architecture)
    assert compute_shapes(model, variables, BATCH) == expected
    assert compute_shapes(model, variables, BATCH._replace(target=None))[2] is None


class TextFirstModel(MMTModel):
    def encode(self, source, regions, rng):
        inputs = self.embed(source, rng).followed_by(self.encoder.embed_regions(regions, rng))
        return self.encoder(inputs, rng)


def test_compute_attention_maps_finds_regions_on_either_side_of_text():
    """Regions have no position embedding, so their side does not change the attention to them."""
    model, variables = tiny.build_tiny_model("mmt")
    compute = jax.jit(compute_attention_maps, static_argnums=0)
    regions_first = compute(model, variables, BATCH)
    text_first = compute(TextFirstModel(model.spec), variables, BATCH)
    tiny.assert_close(text_first.regions, regions_first.regions)
    tiny.assert_close(text_first.target_regions, regions_first.cross[..., :5])
    np.testing.assert_array_equal(regions_first.target_regions, regions_first.cross[..., :5])
    np.testing.assert_array_equal(regions_first.regions[:, 0, 0, 0] > 0, BATCH.regions.mask)
    np.testing.assert_array_equal(regions_first.memory_is_visual[0], np.arange(15) < 5)
    np.testing.assert_array_equal(text_first.memory_is_visual[0], np.arange(15) >= 10)


class IdentityLayer(EncoderLayer):
    def __call__(self, x, *arguments):
        return x


class IdentityEncoder(Encoder):
    layer_type = IdentityLayer


class RecordingModel(NMTModel):
    shape: tuple = (4, 1, 10, 5)
    encoder_type = IdentityEncoder

    def encode(self, source, regions, rng):
        for value in (1.0, 2.0):
            record_region_attention(self, jnp.full(self.shape, value))
        return super().encode(source, regions, rng)


def test_record_region_attention_gives_one_layer_per_call():
    model, variables = tiny.build_tiny_model("nmt")
    compute = jax.jit(compute_attention_maps, static_argnums=0)
    maps = compute(RecordingModel(model.spec), variables, BATCH._replace(target=None))
    assert maps.regions.shape == (4, 2, 1, 10, 5)
    assert maps.regions[0, :, 0, 0, 0].tolist() == [1, 2]
    assert maps.encoder is None


@pytest.mark.parametrize("shape", [(4, 10, 5), (4, 1, 5, 10)])
def test_record_region_attention_rejects_wrong_shape(shape):
    model, variables = tiny.build_tiny_model("nmt")
    with pytest.raises(UserError, match="source_length, num_regions"):
        compute_shapes(RecordingModel(model.spec, shape), variables, BATCH)


class RecordingDecoderLayer(DecoderLayer):
    def apply_cross_attention(self, x, *arguments):
        record_target_region_attention(self, jnp.ones((len(x), 3, x.shape[1], 5)))
        return super().apply_cross_attention(x, *arguments)


class RecordingDecoder(Decoder):
    layer_type = RecordingDecoderLayer


class RecordingDecoderModel(NMTModel):
    decoder_type = RecordingDecoder


def test_record_target_region_attention_gives_one_layer_per_call():
    model, variables = tiny.build_tiny_model("nmt")
    compute = functools.partial(compute_attention_maps, RecordingDecoderModel(model.spec))
    maps = jax.eval_shape(compute, variables, BATCH)
    assert maps.target_regions.shape == (4, 2, 3, 10, 5)
    assert maps.regions is None
