"""The encoder and the decoder. Token embeddings are passed in, so that both can share them."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from vgmt_jax.data.records import TokenBatch
from vgmt_jax.errors import UserError
from vgmt_jax.models.layer_calls import call_layer
from vgmt_jax.models.layers import (
    DecoderLayer,
    EncoderLayer,
    KVCache,
    Memory,
    make_embedding,
    make_layer_norm,
    make_segment_mask,
)
from vgmt_jax.models.noise import TrainingRng, dropout
from vgmt_jax.models.spec import ModelSpec
from vgmt_jax.settings import Settings


class States(NamedTuple):
    """Hidden states of tokens, regions or both. Those that a decoder attends to are its memory."""

    vectors: jax.Array  # [batch, length, width]
    segments: jax.Array  # [batch, length], as in `TokenBatch`: 0 for padding

    def followed_by(self, other: States) -> States:
        """Concatenates `self` and `other` along the length axis."""
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), self, other)

    def gather_positions(self, positions: jax.Array) -> States:
        """Returns the states at `positions` [batch, count]."""
        indices = jnp.arange(len(positions))[:, None], positions
        return States(self.vectors[indices], self.segments[indices])


class Stack(nn.Module):
    """Position and language embeddings, the layers, and a pre-norm model's final norm.

    Attributes:
        spec: The model's `spec`.
        options: The model's `options`.
        layer_type: The class that `build_layer` instantiates.
    """

    spec: ModelSpec
    options: Any = dataclasses.field(default=Settings(), kw_only=True, hash=False)

    layer_type: ClassVar[type[EncoderLayer]]

    def setup(self) -> None:
        settings = self.spec.transformer
        self.positions = make_embedding(settings.max_positions, settings.width)
        self.languages = make_embedding(len(self.spec.languages), settings.width)
        self.embedding_norm = make_layer_norm(settings)
        self.layers = [self.build_layer() for _ in range(settings.layers)]
        self.final_norm = make_layer_norm(settings) if settings.norm == "pre" else lambda x: x

    def build_layer(self) -> EncoderLayer:
        """Returns a new layer. Override it to pass the layer more, such as `self.options`."""
        return self.layer_type(self.spec.transformer)

    def embed(self, token_vectors: jax.Array, text: TokenBatch, rng: TrainingRng | None) -> States:
        """Adds the position and language embeddings to `token_vectors` [batch, length, width]."""
        x = token_vectors + self.positions(text.positions) + self.languages(text.languages)
        return States(dropout(self.embedding_norm(x), rng, self.path), text.segments)


class Encoder(Stack):
    """The Transformer encoder."""

    layer_type = EncoderLayer

    def __call__(
        self, inputs: States, rng: TrainingRng | None, query_positions: jax.Array | None = None
    ) -> States:
        """Encodes `inputs`.

        Args:
            inputs: [batch, length, width]
            rng: For dropout. None outside training.
            query_positions: [batch, count]. If given, the last layer computes only these positions.

        Returns:
            [batch, length, width], or [batch, count, width] with `query_positions`.
        """
        x, segments = inputs.vectors, inputs.segments
        mask = make_segment_mask(segments, segments)
        *earlier_layers, last_layer = self.layers
        for layer in earlier_layers:
            x = call_layer(layer, rng, x, mask, rng)
        if query_positions is None:
            return States(self.final_norm(call_layer(last_layer, rng, x, mask, rng)), segments)
        queries = States(x, segments).gather_positions(query_positions)
        mask = make_segment_mask(queries.segments, segments)
        x = call_layer(last_layer, rng, queries.vectors, mask, rng, x)
        return States(self.final_norm(x), queries.segments)


class CrossAttentionCache(NamedTuple):
    """The memory as each decoder layer reads it, computed once for all steps and hypotheses."""

    layers: list[Any]  # each layer's result of `project_memory`; `KVCache` for the shipped layer
    segments: jax.Array  # [batch, memory_length]

    def pad_to_multiple(self, multiple: int) -> CrossAttentionCache:
        """Pads the memory length to `multiple` with masked positions, which changes no output.

        If a layer holds anything but a `KVCache` of the memory, its length axes are unknown, and
        nothing is padded.
        """
        length = self.segments.shape[1]
        if not all(type(x) is KVCache and x.keys.shape[3] == length for x in self.layers):
            return self

        def pad_axis(x: jax.Array, axis: int) -> jax.Array:
            pad_widths = [(0, 0)] * x.ndim
            pad_widths[axis] = (0, -length % multiple)
            return jnp.pad(x, pad_widths)

        layers = [KVCache(pad_axis(keys, 3), pad_axis(values, 2)) for keys, values in self.layers]
        return CrossAttentionCache(layers, pad_axis(self.segments, 1))


class Decoder(Stack):
    """The Transformer decoder."""

    layer_type = DecoderLayer

    def project_memory(self, memory: Memory) -> CrossAttentionCache:
        """Returns the result of each layer's `project_memory`."""
        layers = [layer.project_memory(memory) for layer in self.layers]
        batch_size = len(memory.segments)
        for leaf in jax.tree.leaves(layers):
            # Search gathers sentences along this axis, so it would fail only after training.
            if jnp.shape(leaf)[:1] != (batch_size,):
                raise UserError(
                    f"{type(self.layers[0]).__name__}.project_memory returned an array of shape "
                    f"{jnp.shape(leaf)}, but each needs a leading batch axis of size {batch_size}"
                )
        return CrossAttentionCache(layers, memory.segments)

    def __call__(
        self,
        inputs: States,
        memory: CrossAttentionCache,
        mask: jax.Array,
        rng: TrainingRng | None,
        cache: list[KVCache] | None = None,
        cache_indices: jax.Array | None = None,
    ) -> tuple[jax.Array, list[KVCache]]:
        """Decodes `inputs`.

        Args:
            inputs: [batch, length, width]
            memory: The result of `project_memory`.
            mask: [batch, length, length], or [batch, length, cache_length] with a cache.
            rng: For dropout. None outside training.
            cache: Each layer's self-attention keys and values of earlier steps.
            cache_indices: Where the keys and values of `inputs` go in `cache`, [batch, length].

        Returns:
            The output layer's input [batch, length, width], and the updated cache.
        """
        x = inputs.vectors
        memory_mask = make_segment_mask(inputs.segments, memory.segments)
        new_cache = []
        for index, layer in enumerate(self.layers):
            layer_cache = None if cache is None else cache[index]
            arguments = (mask, memory.layers[index], memory_mask, rng, layer_cache, cache_indices)
            x, key_values = call_layer(layer, rng, x, *arguments)
            new_cache.append(key_values)
        return self.final_norm(x), new_cache
