import logging

import jax
import msgspec
import numpy as np
import pytest

from tests import tiny
from vgmt_jax.errors import UserError
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.warm_start import warm_start


@pytest.mark.parametrize("copy_attention", [True, False])
def test_warm_start_loads_encoder_and_decoder_from_pretrained_encoder(copy_attention):
    pretrained = tiny.build_tiny_model("masked_lm")[1]
    initial = jax.tree.map(np.zeros_like, tiny.build_tiny_model("mmt")[1])
    params = warm_start(initial, pretrained, copy_attention=copy_attention)["params"]
    for name in ("words", "word_bias", "encoder"):
        np.testing.assert_equal(params[name], pretrained["params"][name])
    np.testing.assert_equal(params["decoder"]["positions"], params["encoder"]["positions"])

    layer, encoder_layer = params["decoder"]["layers_1"], params["encoder"]["layers_1"]
    np.testing.assert_equal({name: layer[name] for name in encoder_layer}, encoder_layer)
    for suffix in ("attention", "residual"):
        initial_weights = initial["params"]["decoder"]["layers_1"][f"cross_{suffix}"]
        expected = encoder_layer[f"self_{suffix}"] if copy_attention else initial_weights
        np.testing.assert_equal(layer[f"cross_{suffix}"], expected)


def make_variables(architecture, **overrides):
    spec = tiny.build_tiny_model(architecture)[0].spec
    transformer = msgspec.structs.replace(spec.transformer, **overrides)
    return tiny.make_random_variables(
        build_model(msgspec.structs.replace(spec, transformer=transformer))
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"share_embeddings": False}, "--config.model.share_embeddings=False"),
        ({"layers": 3}, "no decoder/layers_2, encoder/layers_2,"),
    ],
)
def test_warm_start_rejects_dropping_required_weights(overrides, message):
    with pytest.raises(UserError, match=message):
        warm_start(
            tiny.build_tiny_model("nmt")[1], make_variables("nmt", **overrides), copy_attention=True
        )


def test_warm_start_rejects_dropping_final_norm():
    with pytest.raises(UserError, match="encoder/final_norm"):
        warm_start(
            tiny.build_tiny_model("nmt", "post")[1],
            tiny.build_tiny_model("masked_lm")[1],
            copy_attention=True,
        )


def test_warm_start_rejects_dropping_generator_block():
    with pytest.raises(UserError, match="generator/f0_up_0"):
        warm_start(
            tiny.build_tiny_model("imagit")[1],
            tiny.build_tiny_model("imagit", up_blocks=1)[1],
            copy_attention=True,
        )


def test_warm_start_copies_shared_embedding_to_both_sides():
    trained = tiny.build_tiny_model("nmt")[1]
    initial = jax.tree.map(np.zeros_like, make_variables("nmt", share_embeddings=False))
    params = warm_start(initial, trained, copy_attention=True)["params"]
    np.testing.assert_equal(
        [params["words"], params["target_words"]], [trained["params"]["words"]] * 2
    )


def test_warm_start_logs_loaded_initialized_and_dropped_submodules(caplog):
    initial, trained = (
        tiny.build_tiny_model("gated_fusion")[1],
        tiny.build_tiny_model("masked_lm")[1],
    )
    with caplog.at_level(logging.INFO, "vgmt_jax.models.warm_start"):
        warm_start(initial, trained, copy_attention=True)
        warm_start(tiny.build_tiny_model("nmt")[1], trained, copy_attention=False)
    assert caplog.messages[0] == (
        "warm start: loaded decoder, encoder, word_bias, words; "
        "initialized picture_gate, projector, word_gate; "
        "dropped encoder/box_encoding, encoder/projector, label_head"
    )
    assert "initialized decoder/layers_{0,1}/cross_attention, " in caplog.messages[1]


def test_warm_start_rejects_different_shape():
    initial, trained = tiny.build_tiny_model("nmt")[1], make_variables("nmt", max_positions=64)
    with pytest.raises(UserError, match=r"\(64, 16\) in the init model but \(512, 16\)"):
        warm_start(initial, trained, copy_attention=True)
