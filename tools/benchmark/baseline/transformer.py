"""The Transformer in PyTorch, as functions of weights that keep their Flax names."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tools.benchmark.training_job import BaselineConfig
from vgmt_jax.tokenization.tokenizer import MASK

type Weights = dict[str, Any]  # nested as in Flax, with kernels in PyTorch's axis order


class MaskedStates(NamedTuple):
    """Hidden states and their padding mask."""

    vectors: Tensor  # [batch, length, width]
    mask: Tensor  # [batch, length], false for padding


def concatenate_states(first: MaskedStates, second: MaskedStates) -> MaskedStates:
    """Concatenates along the length axis."""
    return MaskedStates(
        torch.cat([first.vectors, second.vectors], dim=1),
        torch.cat([first.mask, second.mask], dim=1),
    )


def apply_linear(weights: Weights, x: Tensor) -> Tensor:
    return functional.linear(x, weights["kernel"], weights.get("bias"))


def compute_token_loss(
    x: Tensor, embedding: Tensor, bias: Tensor, labels: Tensor, label_smoothing: float = 0.0
) -> Tensor:
    """Returns the mean cross-entropy of states [tokens, width] against labels [tokens]."""
    logits = functional.linear(x, embedding, bias)
    return functional.cross_entropy(logits, labels, label_smoothing=label_smoothing)


def compute_fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_rate: float
) -> Tensor:
    """Attends over inputs [batch, heads, length, head_dim]; causally if `mask` is None."""
    return functional.scaled_dot_product_attention(
        query, key, value, mask, dropout_rate, is_causal=mask is None
    )


def compute_plain_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_rate: float
) -> Tensor:
    """Equals `compute_fused_attention`, but is several times faster in bfloat16 on some CPUs."""
    scores = query @ key.mT * query.shape[-1] ** -0.5
    if mask is None:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    probabilities = scores.masked_fill(~mask, -torch.inf).softmax(dim=-1)
    return functional.dropout(probabilities, dropout_rate) @ value


class Transformer:
    """The encoder and decoder. A `stack` argument is `"encoder"` or `"decoder"`.

    Args:
        weights: The model's weights.
        config: The hyperparameters.
        fused: Whether to use PyTorch's fused attention kernel.
        compiled: Whether to compile each layer type once, for any shape, as PyTorch advises.
    """

    def __init__(
        self, weights: Weights, config: BaselineConfig, *, fused: bool, compiled: bool
    ) -> None:
        self.weights = weights
        self.config = config
        self.compute_token_loss = compute_token_loss
        self._compute_attention = compute_fused_attention if fused else compute_plain_attention
        if compiled:
            for name in ("apply_encoder_layer", "apply_decoder_layer", "compute_token_loss"):
                setattr(self, name, torch.compile(getattr(self, name), dynamic=True))

    def embed_tokens(self, stack: str, text: dict[str, Tensor]) -> MaskedStates:
        weights = self.weights[stack]
        x = functional.embedding(text["token_ids"], self.get_token_embedding(stack))
        for table in ("positions", "languages"):
            x = x + functional.embedding(text[table], weights[table]["embedding"])
        x = self._normalize(weights["embedding_norm"], x)
        return MaskedStates(functional.dropout(x, self.config.hidden_dropout), text["segments"] > 0)

    def embed_regions(
        self, regions: dict[str, Tensor], is_masked: Tensor | None = None
    ) -> MaskedStates:
        """Embeds regions. Where `is_masked` [batch, regions], the mask token replaces features."""
        weights = self.weights["encoder"]
        x = apply_linear(weights["projector"], regions["features"].float()).relu()
        if is_masked is not None:
            x = torch.where(is_masked[..., None], self.get_token_embedding("encoder")[MASK], x)
        x = x + apply_linear(weights["box_encoding"], regions["boxes"]).relu()
        x = x + weights["languages"]["embedding"][-1]
        return MaskedStates(functional.dropout(x, self.config.region_dropout), regions["mask"])

    def encode(self, inputs: MaskedStates) -> MaskedStates:
        weights, x = self.weights["encoder"], inputs.vectors
        for index in range(self.config.layer_count):
            x = self.apply_encoder_layer(weights[f"layers_{index}"], x, inputs.mask)
        return MaskedStates(self.apply_final_norm(weights, x), inputs.mask)

    def decode(self, memory: MaskedStates, target: dict[str, Tensor]) -> Tensor:
        """Returns the decoder's states, [batch, target_length, width]."""
        weights, x = self.weights["decoder"], self.embed_tokens("decoder", target).vectors
        for index in range(self.config.layer_count):
            x = self.apply_decoder_layer(weights[f"layers_{index}"], x, memory.vectors, memory.mask)
        return self.apply_final_norm(weights, x)

    def get_token_embedding(self, stack: str) -> Tensor:
        is_untied = stack == "decoder" and "target_words" in self.weights
        return self.weights["target_words" if is_untied else "words"]["embedding"]

    def apply_encoder_layer(
        self, layer: Weights, x: Tensor, mask: Tensor, context: Tensor | None = None
    ) -> Tensor:
        """Keys and values come from `context`, or else from `x`. `mask` covers the keys."""
        if context is not None:
            context = self._apply_pre_norm(layer["self_residual"], context)
        x = self._apply_attention(layer, "self", x, context, mask)
        return self._apply_feed_forward(layer, x)

    def apply_decoder_layer(
        self, layer: Weights, x: Tensor, memory: Tensor, memory_mask: Tensor
    ) -> Tensor:
        x = self._apply_attention(layer, "self", x, None, None)
        x = self._apply_attention(layer, "cross", x, memory, memory_mask)
        return self._apply_feed_forward(layer, x)

    def apply_final_norm(self, weights: Weights, x: Tensor) -> Tensor:
        return self._normalize(weights["final_norm"], x) if self.config.pre_norm else x

    def _normalize(self, weights: Weights, x: Tensor) -> Tensor:
        scale, bias = weights["scale"], weights["bias"]
        return functional.layer_norm(x, scale.shape, scale, bias, self.config.norm_epsilon)

    def _apply_attention(
        self, layer: Weights, prefix: str, x: Tensor, context: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        """Applies the `self` or `cross` attention block; causally if `mask` is None."""
        weights, residual = layer[f"{prefix}_attention"], layer[f"{prefix}_residual"]
        queries = self._apply_pre_norm(residual, x)
        if context is None:
            context = queries
        if mask is not None:
            mask = mask[:, None, None]

        def project(name: str, inputs: Tensor) -> Tensor:
            projected = apply_linear(weights[name], inputs)
            return projected.unflatten(-1, (self.config.head_count, -1)).transpose(1, 2)

        heads = project("query", queries), project("key", context), project("value", context)
        attended = self._compute_attention(*heads, mask, self.config.attention_dropout)
        output = apply_linear(weights["output"], attended.transpose(1, 2).flatten(2))
        return self._add_residual(residual, x, output)

    def _apply_feed_forward(self, layer: Weights, x: Tensor) -> Tensor:
        weights, residual = layer["feed_forward"], layer["feed_forward_residual"]
        hidden = functional.gelu(apply_linear(weights["expand"], self._apply_pre_norm(residual, x)))
        return self._add_residual(residual, x, apply_linear(weights["contract"], hidden))

    def _apply_pre_norm(self, residual: Weights, x: Tensor) -> Tensor:
        return self._normalize(residual["norm"], x) if self.config.pre_norm else x

    def _add_residual(self, residual: Weights, x: Tensor, output: Tensor) -> Tensor:
        x = x + functional.dropout(output, self.config.hidden_dropout)
        return x if self.config.pre_norm else self._normalize(residual["norm"], x)
