"""The Transformer's building blocks: attention, the feed-forward block, and the two layers."""

import functools
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp

from vgmt_jax.models.initializers import make_normal_initializer, make_uniform_initializer
from vgmt_jax.models.noise import TrainingRng, dropout
from vgmt_jax.models.spec import TransformerSettings
from vgmt_jax.ops.attention import MASK_VALUE, attention
from vgmt_jax.ops.gelu import gelu
from vgmt_jax.ops.layer_norm import LayerNorm
from vgmt_jax.ops.matmul import linear


class Linear(nn.Module):
    """A dense layer, [..., inputs] to [..., features], that follows `train.precision`.

    It is initialized as in PyTorch, where the papers' models were: uniform in ±1 / sqrt(inputs).
    """

    features: int
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        init_uniform = make_uniform_initializer(x.shape[-1] ** -0.5)
        kernel = self.param("kernel", init_uniform, (x.shape[-1], self.features))
        bias = self.param("bias", init_uniform, (self.features,)) if self.use_bias else None
        return linear(x, kernel, bias)


def make_embedding(size: int, width: int, name: str | None = None) -> nn.Embed:
    """Returns a [size, width] embedding, initialized with standard deviation 1 / sqrt(width)."""
    return nn.Embed(size, width, embedding_init=make_normal_initializer(width**-0.5), name=name)


def make_layer_norm(settings: TransformerSettings, name: str | None = None) -> LayerNorm:
    """Returns a layer norm with the model's epsilon."""
    return LayerNorm(epsilon=settings.norm_epsilon, name=name)


def masked_mean(tokens: jax.Array, mask: jax.Array) -> jax.Array:
    """Averages over the length axis.

    Args:
        tokens: [batch, length, width]
        mask: False for padding, [batch, length].

    Returns:
        [batch, width], 0 for a sequence that is all padding.
    """
    total = jnp.where(mask[..., None], tokens, 0).sum(axis=1)
    return total / jnp.maximum(mask.sum(axis=1, keepdims=True), 1)


def masked_softmax(scores: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the softmax over the last axis where `mask` is true; uniform if it is all false."""
    return jax.nn.softmax(jnp.where(mask, scores, MASK_VALUE))


def make_segment_mask(query_segments: jax.Array, key_segments: jax.Array) -> jax.Array:
    """Returns the mask with which a position attends to its own example, and to no padding.

    Args:
        query_segments: [batch, query_length], as `TokenBatch.segments`.
        key_segments: [batch, key_length]

    Returns:
        Boolean, [batch, query_length, key_length].
    """
    key_segments = key_segments[:, None, :]
    return (query_segments[:, :, None] == key_segments) & (key_segments > 0)


class Memory(Protocol):
    """The result of `encode`: `States`, or a NamedTuple with these fields and further ones."""

    @property
    def vectors(self) -> jax.Array:
        """[batch, memory_length, width]"""

    @property
    def segments(self) -> jax.Array:
        """[batch, memory_length], 0 for padding."""


class KVCache(NamedTuple):
    """Projected keys and values."""

    keys: jax.Array  # [batch, heads, head_width, length]
    values: jax.Array  # [batch, heads, length, head_width]

    def write_entries(self, new: KVCache, cache_indices: jax.Array) -> KVCache:
        """Returns a copy with the positions of `new` written at `cache_indices` [batch, count]."""
        batch_indices = jnp.arange(len(cache_indices))[:, None]
        keys = new.keys.transpose(0, 3, 1, 2).astype(self.keys.dtype)
        values = new.values.swapaxes(1, 2).astype(self.values.dtype)
        return KVCache(
            self.keys.at[batch_indices, :, :, cache_indices].set(keys, unique_indices=True),
            self.values.at[batch_indices, :, cache_indices].set(values, unique_indices=True),
        )


class Attention(nn.Module):
    """Multi-head attention. Keys and values are projected separately, so they can be cached."""

    settings: TransformerSettings

    def setup(self) -> None:
        self.query = Linear(self.settings.width)
        self.key = Linear(self.settings.width)
        self.value = Linear(self.settings.width)
        self.output = Linear(self.settings.width)

    def project_key_values(self, x: jax.Array) -> KVCache:
        """Returns the keys and values of `x`, [batch, key_length, any width]."""
        return KVCache(self._split_heads(self.key(x)).mT, self._split_heads(self.value(x)))

    def __call__(
        self, x: jax.Array, context: KVCache, mask: jax.Array, rng: TrainingRng | None
    ) -> jax.Array:
        """Returns the output of `attend`, without the weights."""
        output, _ = self.attend(x, context, mask, rng)
        return output

    def attend(
        self, x: jax.Array, context: KVCache, mask: jax.Array, rng: TrainingRng | None
    ) -> tuple[jax.Array, jax.Array]:
        """Attends from `x` to `context`.

        Args:
            x: The queries before projection, [batch, query_length, width].
            context: The result of `project_key_values`.
            mask: True where a query may attend to a key, [batch, query_length or 1, key_length].
            rng: For dropout on the weights. None outside training.

        Returns:
            The output [batch, query_length, width], and the weights before dropout
            [batch, heads, query_length, key_length].
        """
        queries = self._split_heads(self.query(x))
        apply_dropout = functools.partial(dropout, rng=rng, path=self.path, kind="attention")
        heads, weights = attention(queries, context.keys, context.values, mask, apply_dropout)
        self.sow("intermediates", "weights", weights)
        return self.output(heads.swapaxes(1, 2).reshape(*x.shape[:2], -1)), weights

    def _split_heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], self.settings.heads, -1).swapaxes(1, 2)


class FeedForward(nn.Module):
    """The position-wise feed-forward network."""

    settings: TransformerSettings

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        activation = gelu if self.settings.activation == "gelu" else nn.relu
        x = activation(Linear(self.settings.feed_forward, name="expand")(x))
        return Linear(self.settings.width, name="contract")(x)


class Residual(nn.Module):
    """A residual connection with dropout and a pre-norm or post-norm.

    Use it as `residual.add_update(x, sublayer(residual.normalize_input(x)), rng)`.
    """

    settings: TransformerSettings

    def setup(self) -> None:
        self.norm = make_layer_norm(self.settings)

    def normalize_input(self, x: jax.Array) -> jax.Array:
        """Returns the sublayer's input, which only a pre-norm model normalizes."""
        return self.norm(x) if self.settings.norm == "pre" else x

    def add_update(self, x: jax.Array, update: jax.Array, rng: TrainingRng | None) -> jax.Array:
        """Returns `x + dropout(update)`, which only a post-norm model normalizes."""
        x = x.astype(update.dtype) + dropout(update, rng, self.path)
        return x if self.settings.norm == "pre" else self.norm(x)


class EncoderLayer(nn.Module):
    """Self-attention, then the feed-forward network."""

    settings: TransformerSettings

    def setup(self) -> None:
        self.self_attention = Attention(self.settings)
        self.self_residual = Residual(self.settings)
        self.feed_forward = FeedForward(self.settings)
        self.feed_forward_residual = Residual(self.settings)

    def __call__(
        self,
        x: jax.Array,
        mask: jax.Array,
        rng: TrainingRng | None,
        context: jax.Array | None = None,
    ) -> jax.Array:
        """Returns the layer's output, with the shape of `x`.

        Args:
            x: [batch, query_length, width]
            mask: [batch, query_length, key_length]
            rng: For dropout. None outside training.
            context: The source of keys and values, [batch, key_length, width]. None means `x`.
        """
        queries = self.self_residual.normalize_input(x)
        context = queries if context is None else self.self_residual.normalize_input(context)
        key_values = self.self_attention.project_key_values(context)
        update = self.self_attention(queries, key_values, mask, rng)
        return self.apply_feed_forward(self.self_residual.add_update(x, update, rng), rng)

    def apply_feed_forward(self, x: jax.Array, rng: TrainingRng | None) -> jax.Array:
        """Applies the feed-forward sublayer, with its residual connection."""
        update = self.feed_forward(self.feed_forward_residual.normalize_input(x))
        return self.feed_forward_residual.add_update(x, update, rng)


class DecoderLayer(EncoderLayer):
    """An encoder layer with cross-attention in the middle. The rest has the same weight names.

    To change how the memory is used, override `project_memory` and `apply_cross_attention`. In
    search the length axis holds a sentence's hypotheses, so only self-attention may mix positions.
    """

    def setup(self) -> None:
        super().setup()
        self.cross_attention = Attention(self.settings)
        self.cross_residual = Residual(self.settings)

    def project_memory(self, memory: Memory) -> Any:
        """Computes what this layer reads from the memory, once for each sentence.

        Args:
            memory: The result of the model's `encode`, with all of its fields.

        Returns:
            The `memory` argument of `apply_cross_attention`: any pytree whose arrays all have a
            leading batch axis.
        """
        return self.cross_attention.project_key_values(memory.vectors)

    def apply_cross_attention(
        self, x: jax.Array, memory: Any, memory_mask: jax.Array, rng: TrainingRng | None
    ) -> jax.Array:
        """Applies the cross-attention sublayer, with its residual connection.

        Args:
            x: [batch, length, width]
            memory: The result of `project_memory`.
            memory_mask: [batch, length, memory_length], all false for a padding position of `x`.
            rng: For dropout. None outside training.

        Returns:
            [batch, length, width]
        """
        queries = self.cross_residual.normalize_input(x)
        update = self.cross_attention(queries, memory, memory_mask, rng)
        return self.cross_residual.add_update(x, update, rng)

    def __call__(self, *arguments: Any) -> tuple[jax.Array, KVCache]:  # type: ignore[override]
        """Takes the arguments of `decode`. A subclass may override either method."""
        return self.decode(*arguments)

    def decode(
        self,
        x: jax.Array,
        mask: jax.Array,
        memory: Any,
        memory_mask: jax.Array,
        rng: TrainingRng | None,
        cache: KVCache | None,
        cache_indices: jax.Array | None,
    ) -> tuple[jax.Array, KVCache]:
        """Applies self-attention, cross-attention and the feed-forward network.

        Args:
            x: [batch, length, width]
            mask: [batch, length, length], or [batch, length, cache_length] with a cache.
            memory: The result of `project_memory`.
            memory_mask: [batch, length, memory_length]
            rng: For dropout. None outside training.
            cache: The self-attention keys and values of earlier steps. None outside search.
            cache_indices: Where the keys and values of `x` go in `cache`, [batch, length].

        Returns:
            The output [batch, length, width], and the updated cache.
        """
        queries = self.self_residual.normalize_input(x)
        key_values = self.self_attention.project_key_values(queries)
        if cache is not None and cache_indices is not None:
            key_values = cache.write_entries(key_values, cache_indices)
        update = self.self_attention(queries, key_values, mask, rng)
        x = self.self_residual.add_update(x, update, rng)
        x = self.apply_cross_attention(x, memory, memory_mask, rng)
        return self.apply_feed_forward(x, rng), key_values
