"""The base classes of architectures: `Model`, and `TranslationModel`, which adds a decoder."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp

from vgmt_jax.data.records import Batch, DecodeInputs, Regions, TokenBatch
from vgmt_jax.models.initializers import run_initializers
from vgmt_jax.models.layers import KVCache, Memory, make_embedding, make_segment_mask
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.models.spec import ModelSpec
from vgmt_jax.models.transformer import CrossAttentionCache, Decoder, Encoder, States
from vgmt_jax.ops.matmul import linear, transpose
from vgmt_jax.settings import Settings

type Variables = dict[str, Any]  # Flax collections: `params`, and any state


class OutputLayer(NamedTuple):
    """The projection from hidden states [..., width] to logits [..., vocabulary_size]."""

    matrix: jax.Array  # [width, vocabulary_size]
    bias: jax.Array  # [vocabulary_size]
    dtype: jax.typing.DTypeLike | None = jnp.float32  # of the logits; None is the activations'

    def __call__(self, x: jax.Array) -> jax.Array:
        return linear(x, self.matrix, self.bias, self.dtype)


class Imagination(Protocol):
    """The result of `Model.imagine`: any record with this field."""

    @property
    def tokens(self) -> jax.Array:
        """The imagined visual tokens, [batch, num_cells, visual_width]."""


class Model(nn.Module):
    """A token embedding, an encoder, and an output layer that is tied to the embedding.

    Attributes:
        spec: The model's sizes, languages and features.
        options: The architecture's own settings, an instance of `options_type`. A subclass may
            declare this field again to give it a type.
        options_type: A `Settings` subclass, which `config.options.<architecture>` fills.
        sees_pictures: Whether translating takes an image.
        translates: Whether the model is a `TranslationModel`.
        imagines: Whether the model generates visual features from text. It must then implement
            `imagine`, `pool_image` and `zero_imagination`.
        is_standard_transformer: Whether the class computes exactly VTLM's Transformer, so that
            stock BART, XLM, CTranslate2 and the VTLM layout can express it. Export reads it from
            the class's own body, so a subclass does not inherit it.
        supports_packing: Whether several examples without images may be packed into one sequence.
        training_only: The submodules that translating does not need.
        encoder_type: The class of `self.encoder`.
    """

    spec: ModelSpec
    options: Any = dataclasses.field(default=Settings(), kw_only=True, hash=False)

    options_type: ClassVar[type[Settings] | None] = None
    sees_pictures: ClassVar[bool] = False
    translates: ClassVar[bool] = False
    imagines: ClassVar[bool] = False
    is_standard_transformer: ClassVar[bool] = False
    supports_packing: ClassVar[bool] = True
    training_only: ClassVar[tuple[str, ...]] = ()
    encoder_type: ClassVar[type[Encoder]] = Encoder

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # A model is a static argument of `jax.jit`, and options may hold lists. `spec` hashes them.
        if "options" in inspect.get_annotations(cls) and "options" not in vars(cls):
            cls.options = dataclasses.field(default=Settings(), hash=False)
        super().__init_subclass__(**kwargs)

    def setup(self) -> None:
        """Creates the submodules. An override calls `super().setup()` and adds its own."""
        vocabulary_size, width = self.spec.vocabulary_size, self.spec.transformer.width
        self.token_embedding = make_embedding(vocabulary_size, width, name="words")
        self.output_bias = self.param("word_bias", nn.initializers.zeros, vocabulary_size)
        self.encoder = self.encoder_type(self.spec, options=self.options)

    def embed(self, text: TokenBatch, rng: TrainingRng | None) -> States:
        """Returns the encoder's input for `text`, [batch, length, width]."""
        return self.encoder.embed(self.token_embedding(text.tokens), text, rng)

    def compute_logits(self, batch: Batch) -> jax.Array:
        """Returns token logits [batch, length, vocabulary_size], without dropout or masking.

        A translation model gives teacher-forced logits at each position of `batch.target`, and a
        masked language model gives logits at each position of `batch.source`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement compute_logits")

    def run_attention_layers(self, batch: Batch) -> jax.Array | None:
        """Runs the forward pass whose attention `compute_attention_maps` collects.

        Returns:
            The segments of the decoder's memory, [batch, memory_length], or None without a decoder.
        """
        self.compute_logits(batch)
        return None

    def get_output_layer(self) -> OutputLayer:
        """Returns the output layer, whose matrix is the transposed `get_output_embedding`."""
        matrix = transpose(self.get_output_embedding().embedding)
        return OutputLayer(matrix.astype(self.output_bias.dtype), self.output_bias)

    def project_to_logits(self, x: jax.Array, rng: TrainingRng | None) -> jax.Array:
        """Applies the output layer. Only in training, the logits have the activations' dtype."""
        return self.get_output_layer()._replace(dtype=jnp.float32 if rng is None else None)(x)

    def get_output_embedding(self) -> nn.Embed:
        """Returns the embedding to which the output layer is tied."""
        return self.token_embedding

    def imagine(self, source: TokenBatch, rng: TrainingRng | None) -> Imagination:
        """Generates visual tokens from the source text. Required if `imagines`."""
        raise NotImplementedError(f"{type(self).__name__} must implement imagine")

    def pool_image(self, regions: Regions) -> jax.Array:
        """Maps real images into the space of the imagined tokens. Required if `imagines`.

        Returns:
            [batch, visual_width]. Retrieval compares it with the mean of the imagined tokens.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement pool_image")

    @nn.nowrap
    def zero_imagination(self, variables: Variables) -> Variables:
        """Returns a copy of `variables` with which all imagined tokens are 0.

        Required if `imagines`: evaluation translates with it, to test that imagination is used.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement zero_imagination")

    def touch_all_params(self, batch: Batch) -> object:
        """Calls every submodule, since Flax creates a weight when it is first used.

        Override it if `compute_logits` leaves a submodule unused, such as a head for training.
        """
        return self.compute_logits(batch)

    @nn.nowrap
    def init_variables(self, seed: int) -> Variables:
        """Returns randomly initialized variables, without computing a forward pass."""
        init = functools.partial(self.init, method=type(self).touch_all_params)
        return dict(run_initializers(init, jax.random.key(seed), _make_abstract_batch(self.spec)))

    @nn.nowrap
    def calibrate(self, variables: Variables, sample: Callable[[], Regions]) -> Variables:
        """Returns `variables` with any constants that are fitted to the training images.

        Args:
            variables: Newly initialized variables.
            sample: Loads the regions of a sample of the training images.
        """
        return variables

    @nn.nowrap
    def get_variable_shapes(self) -> Variables:
        """Returns the tree of `init_variables`, with a `jax.ShapeDtypeStruct` at each leaf."""
        return _compute_variable_shapes(self)


def _make_abstract_batch(spec: ModelSpec) -> Batch:
    """Returns the shapes and dtypes of one example with two tokens and two regions."""

    def make_array(dtype: jax.typing.DTypeLike, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, 2, *shape), dtype)

    text = TokenBatch._make(make_array(jnp.int32) for _ in TokenBatch._fields)
    if spec.features is None:
        return Batch(text, text)
    regions = Regions(
        features=make_array(jnp.float16, spec.features.width),
        boxes=make_array(jnp.float32, 4),
        labels=make_array(jnp.int32),
        scores=make_array(jnp.float32),
        mask=make_array(jnp.bool),
    )
    return Batch(text, text, regions)


@functools.cache
def _compute_variable_shapes(model: Model) -> Variables:
    return jax.eval_shape(lambda: model.init_variables(0))


class TranslationModel(Model):
    """An encoder-decoder model. A fusion method subclasses it and implements `encode`.

    Attributes:
        decoder_type: The class of `self.decoder`.
    """

    translates: ClassVar[bool] = True
    decoder_type: ClassVar[type[Decoder]] = Decoder

    def setup(self) -> None:
        super().setup()
        self.decoder = self.decoder_type(self.spec, options=self.options)
        if not self.spec.transformer.share_embeddings:
            self.target_embedding = make_embedding(
                self.spec.vocabulary_size, self.spec.transformer.width, name="target_words"
            )

    def encode(
        self, source: TokenBatch, regions: Regions | None, rng: TrainingRng | None
    ) -> Memory:
        """Computes the memory, to which the decoder attends.

        Args:
            source: The source sentences, [batch, source_length].
            regions: One image for each sequence, or None for a batch without images.
            rng: For dropout. None outside training.

        Returns:
            `States`, with any visual positions before the text. For a custom decoder layer, it may
            be a NamedTuple with `vectors`, `segments` and further fields for `project_memory`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement encode")

    def __call__(self, batch: Batch, rng: TrainingRng | None = None) -> jax.Array:
        """Returns teacher-forced logits, [batch, target_length, vocabulary_size]."""
        assert batch.target is not None
        return self.decode(self.encode(batch.source, batch.regions, rng), batch.target, rng)

    def decode(self, memory: Memory, target: TokenBatch, rng: TrainingRng | None) -> jax.Array:
        """Returns teacher-forced logits for the `memory` that `encode` returned."""
        mask = jnp.tril(make_segment_mask(target.segments, target.segments))
        inputs = self.decoder.embed(self.get_output_embedding()(target.tokens), target, rng)
        x, _ = self.decoder(inputs, self.decoder.project_memory(memory), mask, rng)
        return self.project_to_logits(x, rng)

    def build_cross_attention_cache(
        self, source: TokenBatch, regions: Regions | None
    ) -> CrossAttentionCache:
        """Encodes the source and projects the memory for each decoder layer, once for a search."""
        return self.decoder.project_memory(self.encode(source, regions, None))

    @nn.nowrap
    def init_cache(
        self, batch_size: int, cache_length: int, dtype: jax.typing.DTypeLike = jnp.float32
    ) -> list[KVCache]:
        """Returns an empty self-attention cache for each decoder layer."""
        settings = self.spec.transformer
        head_width = settings.width // settings.heads
        zeros = jnp.zeros((batch_size, settings.heads, cache_length, head_width), dtype)
        return [KVCache(zeros.mT, zeros) for _ in range(settings.layers)]

    def decode_step(
        self, step: DecodeInputs, language: int, memory: CrossAttentionCache, cache: list[KVCache]
    ) -> tuple[jax.Array, list[KVCache]]:
        """Runs the decoder on the last token of each hypothesis.

        The beam axis takes the role of training's length axis, so a sentence's hypotheses share the
        memory and the cache, which is never reordered.

        Args:
            step: The tokens [batch, beam], with their positions, cache indices and cache mask.
            language: The target language's index in `spec.languages`.
            memory: The result of `build_cross_attention_cache`.
            cache: The result of `init_cache` or of the previous step.

        Returns:
            The output layer's input [batch, beam, width], and the updated cache.
        """
        ones = jnp.ones_like(step.tokens)
        text = TokenBatch(step.tokens, step.positions[:, None] * ones, language * ones, ones)
        inputs = self.decoder.embed(self.get_output_embedding()(step.tokens), text, None)
        return self.decoder(inputs, memory, step.cache_mask, None, cache, step.cache_indices)

    def compute_logits(self, batch: Batch) -> jax.Array:
        return self(batch)

    def run_attention_layers(self, batch: Batch) -> jax.Array:
        memory = self.encode(batch.source, batch.regions, None)
        if batch.target is not None:
            self.decode(memory, batch.target, None)
        return memory.segments

    def get_output_embedding(self) -> nn.Embed:
        if self.spec.transformer.share_embeddings:
            return self.token_embedding
        return self.target_embedding
