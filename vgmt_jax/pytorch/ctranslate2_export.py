"""Writes a text-only translation model for CTranslate2. It does not need PyTorch."""

from pathlib import Path
from typing import Any

import ctranslate2
import jax
import numpy as np
from ctranslate2.specs import TransformerSpec
from ctranslate2.specs.common_spec import Activation

from vgmt_jax.errors import UserError
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.ops.attention import MASK_VALUE
from vgmt_jax.pytorch import weight_names
from vgmt_jax.pytorch.capabilities import is_text_transformer
from vgmt_jax.pytorch.self_check import SelfCheck, check_close
from vgmt_jax.pytorch.weight_names import Weights
from vgmt_jax.tokenization.tokenizer import EOS, NUM_SPECIAL_TOKENS

# The Flax projections that each of CTranslate2's linear layers fuses.
_FUSED_PROJECTIONS = {
    "self": (("query", "key", "value"), ("output",)),
    "cross": (("query",), ("key", "value"), ("output",)),
}


def write_export(trained: TrainedModel, model_directory: Path, output_directory: Path) -> None:
    """Writes the model and its SentencePiece model, and checks its scores against JAX."""
    if not is_text_transformer(trained.metadata.model):
        raise UserError(
            f"{model_directory}: CTranslate2 runs only the standard text-only Transformer, not "
            f"architecture {trained.metadata.model.architecture!r}; use --format=transformers"
        )
    spec = _build_spec(trained)
    spec.validate()
    spec.optimize()
    spec.save(str(output_directory))
    (output_directory / "sentencepiece.model").write_bytes(trained.tokenizer.serialized)
    _check_scores(trained, output_directory)


def _make_suppression_bias(vocabulary_size: int) -> np.ndarray:
    """Returns an output bias that excludes special tokens, which CTranslate2's config cannot do."""
    token_ids = np.arange(vocabulary_size)
    is_suppressed = (token_ids < NUM_SPECIAL_TOKENS) & (token_ids != EOS)
    return np.where(is_suppressed, MASK_VALUE, 0).astype(np.float32)


def _build_spec(trained: TrainedModel) -> TransformerSpec:
    metadata, settings = trained.metadata, trained.metadata.model.transformer
    weights = weight_names.flatten_variables(trained.variables)
    spec = TransformerSpec.from_config(
        settings.layers,
        settings.heads,
        pre_norm=settings.norm == "pre",
        activation=Activation.GELU if settings.activation == "gelu" else Activation.RELU,
        layernorm_embedding=True,
    )
    for stack, language in (("encoder", metadata.source), ("decoder", metadata.target)):
        _set_stack(getattr(spec, stack), weights, stack, metadata.model.languages.index(language))

    tokens, source_embedding = trained.tokenizer.get_tokens(), weights["words/embedding"]
    spec.encoder.embeddings[0].weight = source_embedding
    spec.decoder.embeddings.weight = weights.get("target_words/embedding", source_embedding)
    spec.decoder.projection.weight = spec.decoder.embeddings.weight
    spec.decoder.projection.bias = weights["word_bias"] + _make_suppression_bias(len(tokens))
    spec.register_source_vocabulary(tokens)
    spec.register_target_vocabulary(tokens)
    spec.config.bos_token = spec.config.eos_token = spec.config.decoder_start_token = "</s>"
    spec.config.add_source_bos = spec.config.add_source_eos = True
    spec.config.layer_norm_epsilon = settings.norm_epsilon
    return spec


def _set_stack(spec: Any, weights: Weights, stack: str, language: int) -> None:
    spec.scale_embeddings = False
    spec.position_encodings.encodings = weight_names.fold_language(weights, stack, language)
    _set_norm(spec.layernorm_embedding, weights, f"{stack}/embedding_norm")
    if spec.pre_norm:
        _set_norm(spec.layer_norm, weights, f"{stack}/final_norm")
    for index, layer in enumerate(spec.layer):
        path = f"{stack}/layers_{index}"
        _set_attention(layer.self_attention, weights, path, "self")
        if stack == "decoder":
            _set_attention(layer.attention, weights, path, "cross")
        _set_norm(layer.ffn.layer_norm, weights, f"{path}/feed_forward_residual/norm")
        _set_linear(layer.ffn.linear_0, weights, [f"{path}/feed_forward/expand"])
        _set_linear(layer.ffn.linear_1, weights, [f"{path}/feed_forward/contract"])


def _set_attention(spec: Any, weights: Weights, layer_path: str, attention_type: str) -> None:
    prefix = f"{layer_path}/{attention_type}"
    _set_norm(spec.layer_norm, weights, f"{prefix}_residual/norm")
    for linear, names in zip(spec.linear, _FUSED_PROJECTIONS[attention_type], strict=True):
        _set_linear(linear, weights, [f"{prefix}_attention/{name}" for name in names])


def _set_linear(spec: Any, weights: Weights, paths: list[str]) -> None:
    kernel = np.concatenate([weights[f"{path}/kernel"] for path in paths])
    spec.weight = np.ascontiguousarray(kernel)
    spec.bias = np.concatenate([weights[f"{path}/bias"] for path in paths])


def _set_norm(spec: Any, weights: Weights, path: str) -> None:
    spec.gamma, spec.beta = weights[f"{path}/scale"], weights[f"{path}/bias"]


def _check_scores(trained: TrainedModel, directory: Path) -> None:
    check, tokens = SelfCheck(trained), trained.tokenizer.get_tokens()
    sources = [[tokens[token_id] for token_id in ids] for ids in check.source_ids]
    targets = [[tokens[token_id] for token_id in ids] for ids in check.target_ids]
    translator = ctranslate2.Translator(str(directory), compute_type="float32")
    results = translator.score_batch(sources, targets)
    logits = check.compute_jax_logits(check.batch) + _make_suppression_bias(len(tokens))
    log_probs = np.asarray(jax.nn.log_softmax(logits))
    for index, (result, token_ids) in enumerate(zip(results, check.target_ids, strict=True)):
        labels = [*token_ids, EOS]
        check_close(np.array(result.log_probs), log_probs[index, range(len(labels)), labels])
