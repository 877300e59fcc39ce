"""Converts a JAX model to a Transformers model: stock BART, mBART or XLM, or else its port."""

from typing import Any

import msgspec
import transformers

from vgmt_jax.model_io import ModelMetadata
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.base import Variables
from vgmt_jax.models.noise import DropoutRates
from vgmt_jax.pytorch import vtlm_layout
from vgmt_jax.pytorch.capabilities import fits_stock_bart
from vgmt_jax.pytorch.modules import stock_models
from vgmt_jax.pytorch.port_weights import convert_weights, load_weights
from vgmt_jax.pytorch.ports import find_port
from vgmt_jax.tokenization.tokenizer import BOS, EOS, MASK, NUM_SPECIAL_TOKENS, PAD

_SPECIAL_TOKEN_IDS = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
_DEFAULT_DROPOUT = DropoutRates(hidden=0.1)  # BART's, for a model whose rates are not recorded


def convert_to_torch(metadata: ModelMetadata, variables: Variables) -> Any:
    """Returns the model as stock BART or mBART if one fits, or else as its port, in eval mode."""
    if fits_stock_bart(metadata.model):
        model = _create_stock_bart(metadata)
    else:
        model = _create_port(metadata)
    load_weights(model, convert_weights(metadata, variables, model.state_dict().keys()))
    if build_model(metadata.model).translates:
        model.generation_config = _create_generation_config(metadata)
    return model.eval()


def convert_to_xlm(metadata: ModelMetadata, variables: Variables) -> Any:
    """Returns the text weights of a model that `fits_stock_xlm` as an XLM, in eval mode."""
    spec, settings = metadata.model, metadata.model.transformer
    rates = metadata.dropout or _DEFAULT_DROPOUT
    config = transformers.XLMConfig(
        vocab_size=spec.vocabulary_size,
        emb_dim=settings.width,
        n_layers=settings.layers,
        n_heads=settings.heads,
        gelu_activation=settings.activation == "gelu",
        dropout=rates.hidden,
        attention_dropout=rates.attention,
        n_langs=len(spec.languages),
        lang2id={language: index for index, language in enumerate(spec.languages)},
        max_position_embeddings=settings.max_positions,
        layer_norm_eps=settings.norm_epsilon,
        mask_token_id=MASK,
        **_SPECIAL_TOKEN_IDS,
    )
    state = {}
    for vtlm_key, weight in vtlm_layout.to_vtlm_state(spec, variables, {}).items():
        key = vtlm_key.removeprefix("encoder.")
        if key.startswith("pred_layer"):
            state[key] = weight
        elif not key.startswith(("projector", "regional", "img_")):
            state[f"transformer.{key}"] = weight
    model = stock_models.XLMWithLMHeadModel(config)
    load_weights(model, state)
    return model.eval()


def _create_stock_bart(metadata: ModelMetadata) -> Any:
    arguments = _get_bart_config_arguments(metadata)
    if metadata.model.transformer.norm == "pre":
        return stock_models.MBartForConditionalGeneration(transformers.MBartConfig(**arguments))
    return stock_models.BartForConditionalGeneration(transformers.BartConfig(**arguments))


def _create_port(metadata: ModelMetadata) -> Any:
    spec, settings, features = metadata.model, metadata.model.transformer, metadata.model.features
    port, jax_model = find_port(spec.architecture), build_model(spec)
    config = port.config_class(
        **_get_bart_config_arguments(metadata),
        pre_norm=settings.norm == "pre",
        norm_epsilon=settings.norm_epsilon,
        share_embeddings=settings.share_embeddings,
        region_dropout=(metadata.dropout or _DEFAULT_DROPOUT).regions,
        languages=list(spec.languages),
        uses_images=jax_model.sees_pictures,
        detector=features.detector if features else None,
        feature_width=features.width if features else None,
        region_labels=list(features.labels) if features else [],
        options=msgspec.to_builtins(jax_model.options),
    )
    return port(config)


def _get_bart_config_arguments(metadata: ModelMetadata) -> dict[str, object]:
    settings = metadata.model.transformer
    rates = metadata.dropout or _DEFAULT_DROPOUT
    return {
        "vocab_size": metadata.model.vocabulary_size,
        "d_model": settings.width,
        "encoder_layers": settings.layers,
        "decoder_layers": settings.layers,
        "encoder_ffn_dim": settings.feed_forward,
        "decoder_ffn_dim": settings.feed_forward,
        "encoder_attention_heads": settings.heads,
        "decoder_attention_heads": settings.heads,
        "activation_function": settings.activation,
        "dropout": rates.hidden,
        "attention_dropout": rates.attention,
        "max_position_embeddings": settings.max_positions,
        "decoder_start_token_id": EOS,
        "forced_eos_token_id": None,
        **_SPECIAL_TOKEN_IDS,
    }


def _create_generation_config(metadata: ModelMetadata) -> Any:
    search_arguments: dict[str, float] = {"num_beams": metadata.search.beam}
    if metadata.search.beam > 1:  # Transformers rejects a length penalty for greedy search
        search_arguments["length_penalty"] = metadata.search.length_penalty
    return transformers.GenerationConfig(
        # Not `max_new_tokens`, which would take precedence over a caller's `max_length`.
        max_length=metadata.model.transformer.max_positions,
        suppress_tokens=[token_id for token_id in range(NUM_SPECIAL_TOKENS) if token_id != EOS],
        begin_suppress_tokens=[EOS],
        decoder_start_token_id=EOS,
        **search_arguments,
        **_SPECIAL_TOKEN_IDS,
    )
