"""PyTorch counterparts of the Flax layers in `models/layers.py`, for use in ports."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import MBartConfig
from transformers.activations import ACT2FN
from transformers.models.mbart.modeling_mbart import MBartDecoderLayer


class Attention(nn.Module):
    """Multi-head attention, with the weight names of the Flax `Attention`."""

    def __init__(
        self, config: MBartConfig, heads: int | None = None, context_width: int | None = None
    ) -> None:
        """Creates the projections. `heads` and `context_width` default to the Transformer's."""
        super().__init__()
        self.heads = heads or config.encoder_attention_heads
        self.query = nn.Linear(config.d_model, config.d_model)
        self.key = nn.Linear(context_width or config.d_model, config.d_model)
        self.value = nn.Linear(context_width or config.d_model, config.d_model)
        self.output = nn.Linear(config.d_model, config.d_model)
        self.dropout = nn.Dropout(config.attention_dropout)

    def forward(self, x: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        """Attends from `x` to `context`.

        Args:
            x: The queries' input, [batch, num_queries, width].
            context: The keys' and values' input, [batch, num_keys, context_width].
            mask: True at the visible keys, [batch, num_keys] or [batch, num_queries, num_keys].

        Returns:
            [batch, num_queries, width]. As in Flax, a query with no visible key attends uniformly.
        """
        queries = split_heads(self.query(x), self.heads)
        keys = split_heads(self.key(context), self.heads)
        values = split_heads(self.value(context), self.heads)
        scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
        mask = mask[:, None, None] if mask.ndim == 2 else mask[:, None]
        weights = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(dim=-1)
        return self.output(merge_heads(self.dropout(weights) @ values))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshapes [batch, length, width] to [batch, heads, length, head_width]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """Reshapes [batch, heads, length, head_width] to [batch, length, width]."""
    return x.transpose(1, 2).flatten(2)


class FeedForward(nn.Module):
    """The position-wise feed-forward block, with the weight names of the Flax `FeedForward`."""

    def __init__(self, config: MBartConfig) -> None:
        super().__init__()
        self.expand = nn.Linear(config.d_model, config.encoder_ffn_dim)
        self.activation = ACT2FN[config.activation_function]
        self.contract = nn.Linear(config.encoder_ffn_dim, config.d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.activation(self.expand(x)))


class Residual(nn.Module):
    """A residual connection, with its layer norm before the sublayer or after the sum."""

    def __init__(self, config: MBartConfig) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        self.norm = nn.LayerNorm(config.d_model, eps=config.norm_epsilon)
        self.dropout = nn.Dropout(config.dropout)

    def normalize_input(self, x: Tensor) -> Tensor:
        """Returns the sublayer's input."""
        return self.norm(x) if self.pre_norm else x

    def add_update(self, x: Tensor, update: Tensor) -> Tensor:
        """Adds the sublayer's output `update` to `x`."""
        x = x + self.dropout(update)
        return x if self.pre_norm else self.norm(x)


class EncoderLayer(nn.Module):
    """A Transformer encoder layer, with the weight names of the Flax `EncoderLayer`."""

    def __init__(self, config: MBartConfig) -> None:
        super().__init__()
        self.self_attention = Attention(config)
        self.self_residual = Residual(config)
        self.feed_forward = FeedForward(config)
        self.feed_forward_residual = Residual(config)
        self.add_parts(config)

    def add_parts(self, config: MBartConfig) -> None:
        """Creates a subclass's additional submodules."""

    def forward(self, x: Tensor, mask: Tensor, context: Tensor | None = None) -> Tensor:
        """Applies the layer. The arguments are `Attention`'s, and `context` defaults to `x`."""
        queries = self.self_residual.normalize_input(x)
        context = queries if context is None else self.self_residual.normalize_input(context)
        x = self.self_residual.add_update(x, self.self_attention(queries, context, mask))
        return self.apply_feed_forward(x)

    def apply_feed_forward(self, x: Tensor) -> Tensor:
        """Applies the last sublayer to `x`, [batch, length, width]."""
        update = self.feed_forward(self.feed_forward_residual.normalize_input(x))
        return self.feed_forward_residual.add_update(x, update)


class DecoderLayer(MBartDecoderLayer):
    """The stock decoder layer, for either norm position and with a method for each sublayer.

    Each method takes and returns `x`, [batch, length, width]. During `generate`, `x` holds only the
    last position, and `kwargs` carries the key-value cache, so an override must pass it on.
    """

    def __init__(self, config: MBartConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.pre_norm = config.pre_norm
        self.add_parts(config)

    def add_parts(self, config: MBartConfig) -> None:
        """Creates a subclass's additional submodules."""

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Tensor:
        x = self.apply_self_attention(hidden_states, attention_mask, **kwargs)
        x = self.apply_cross_attention(x, encoder_hidden_states, encoder_attention_mask, **kwargs)
        return self.apply_feed_forward(x)

    def apply_self_attention(self, x: Tensor, mask: Tensor | None, **kwargs: Any) -> Tensor:
        """Applies causal self-attention. `mask` is in Transformers' format."""
        norm = self.self_attn_layer_norm
        update, _ = self.self_attn(self._normalize_input(x, norm), attention_mask=mask, **kwargs)
        return self._add_update(x, update, norm)

    def apply_cross_attention(
        self, x: Tensor, memory: Tensor, mask: Tensor | None, **kwargs: Any
    ) -> Tensor:
        """Attends to `memory`, [batch, memory_length, width]. `mask` is in Transformers' format."""
        norm = self.encoder_attn_layer_norm
        update, _ = self.encoder_attn(
            self._normalize_input(x, norm), key_value_states=memory, attention_mask=mask, **kwargs
        )
        return self._add_update(x, update, norm)

    def apply_feed_forward(self, x: Tensor) -> Tensor:
        """Applies the last sublayer."""
        norm = self.final_layer_norm
        update = self.fc2(self.activation_fn(self.fc1(self._normalize_input(x, norm))))
        return self._add_update(x, update, norm)

    def _normalize_input(self, x: Tensor, norm: nn.Module) -> Tensor:
        return norm(x) if self.pre_norm else x

    def _add_update(self, x: Tensor, update: Tensor, norm: nn.Module) -> Tensor:
        x = x + functional.dropout(update, self.dropout, self.training)
        return x if self.pre_norm else norm(x)
