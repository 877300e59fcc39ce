"""Runs beam search with translation models, on tokenized sentences."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vgmt_jax.data.examples import NUM_EOS_TOKENS, Examples
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.records import Batch, DecodeInputs
from vgmt_jax.decoding import search_sizes
from vgmt_jax.decoding.batching import map_batched, round_up_lengths
from vgmt_jax.decoding.beam_search import (
    FinishedHypotheses,
    SearchCapacity,
    SearchModel,
    beam_search,
)
from vgmt_jax.decoding.ensemble import average_distributions
from vgmt_jax.decoding.guidance import NO_GUIDANCE, apply_guidance, list_conditions
from vgmt_jax.decoding.output_layer import SearchOutputLayer
from vgmt_jax.errors import UserError
from vgmt_jax.models.base import TranslationModel, Variables
from vgmt_jax.ops.matmul import get_activation_dtype
from vgmt_jax.runtime import COMPILER_OPTIONS
from vgmt_jax.settings import SearchSettings
from vgmt_jax.trace_cache import call_saved_executable


class Hypothesis(NamedTuple):
    """An output of the search, without `</s>`, and its length-normalized log-probability."""

    token_ids: list[int]
    score: float


class Search(NamedTuple):
    """The static arguments of a search. With the batch shape, they select the compiled program."""

    models: tuple[TranslationModel, ...]  # several are an ensemble
    settings: SearchSettings
    language_id: int  # of the target
    num_hypotheses: int = 1
    normalize: bool = True  # greedy search is faster without, but its scores are then NaN
    guidance: float = NO_GUIDANCE

    def run(
        self, variables: Sequence[Variables], examples: Examples, store: FeatureStore | None
    ) -> list[list[Hypothesis]]:
        """Returns each example's best hypotheses, best first; none for an empty sentence.

        Every step attends over the entire cache, so the cache is only as large as a search
        usually needs. The few sentences that need more are searched again at a longer length.

        Args:
            variables: The variables of each model.
            examples: The sources, and their image indices.
            store: The store that the image indices refer to.
        """
        results: list[list[Hypothesis]] = [[] for _ in range(len(examples))]
        min_lengths = examples.get_lengths()[:, 0]
        pending = np.flatnonzero(min_lengths > NUM_EOS_TOKENS)
        beam = self.settings.beam
        key = self._replace(models=())._asdict(), [model.spec for model in self.models]
        while len(pending):
            padded_lengths = round_up_lengths(min_lengths, search_sizes.get_padded_lengths(beam))
            outputs = map_batched(
                examples[pending],
                store,
                functools.partial(call_saved_executable, key, _search_batch, self),
                variables,
                padded_lengths=padded_lengths[pending],
                get_batch_sizes=functools.partial(
                    search_sizes.compute_batch_sizes, self.models, beam
                ),
            )
            for index, (finished, is_done) in zip(pending, outputs, strict=True):
                if is_done:
                    results[index] = _unpack_hypotheses(finished, self.normalize)
            pending = pending[[not is_done for _, is_done in outputs]]
            min_lengths = padded_lengths + 1
        return results


def _unpack_hypotheses(finished: FinishedHypotheses, has_scores: bool) -> list[Hypothesis]:
    """Converts one sentence's padded arrays to a list."""
    if not math.isfinite(finished.scores[0]):
        raise UserError("the model's output is not finite: its weights are corrupt")
    return [
        Hypothesis(tokens[:length], score if has_scores else math.nan)
        for tokens, length, score in zip(*(field.tolist() for field in finished), strict=True)
        if score > -np.inf
    ]


@functools.partial(jax.jit, static_argnums=0, compiler_options=COMPILER_OPTIONS)
def _search_batch(
    search: Search, variables: Sequence[Variables], batch: Batch
) -> tuple[FinishedHypotheses, jax.Array]:
    models, settings = search.models, search.settings
    source_lengths = (batch.source.segments > 0).sum(axis=1) - NUM_EOS_TOKENS
    length_limits = search_sizes.compute_max_lengths(source_lengths, models[0])
    max_lengths = jnp.where(source_lengths > 0, length_limits, 0)
    capacity = search_sizes.compute_capacity(models, settings.beam, batch.source.tokens.shape[1])
    model = _build_search_model(search, variables, batch, capacity)
    return beam_search(
        model, max_lengths, capacity, settings, search.num_hypotheses, normalize=search.normalize
    )


def _build_search_model(
    search: Search, variables: Sequence[Variables], batch: Batch, capacity: SearchCapacity
) -> SearchModel:
    """The memory and the cache are nested lists: by member, then by forward pass of guidance."""

    def bind_models() -> list[TranslationModel]:
        """Flax does not allow a bound module to cross a JAX transformation."""
        return [model.bind(tree) for model, tree in zip(search.models, variables, strict=True)]

    output_layers = [
        SearchOutputLayer.from_output_layer(model.get_output_layer()) for model in bind_models()
    ]

    @jax.jit  # so that it is traced only once
    def prefill(sentence_indices: jax.Array) -> Any:
        source, _, regions = jax.tree.map(lambda x: x[sentence_indices], batch)
        return [
            [
                model.build_cross_attention_cache(source, condition).pad_to_multiple(
                    search_sizes.LENGTH_MULTIPLE
                )
                for condition in list_conditions(model, regions, search.guidance)
            ]
            for model in bind_models()
        ]

    def decode_step(inputs: DecodeInputs, memories: Any, caches: Any) -> tuple[jax.Array, Any]:
        logits, new_caches = [], []
        members = zip(bind_models(), output_layers, memories, caches, strict=True)
        for model, output_layer, pass_memories, pass_caches in members:
            outputs = [
                model.decode_step(inputs, search.language_id, memory, cache)
                for memory, cache in zip(pass_memories, pass_caches, strict=True)
            ]
            hidden_states = apply_guidance([states for states, _ in outputs], search.guidance)
            logits.append(output_layer(hidden_states))
            new_caches.append([cache for _, cache in outputs])
        return average_distributions(logits, axis=0), new_caches

    cache_dtype = get_activation_dtype(output_layers[0].matrix.dtype)
    caches = [
        [
            model.init_cache(capacity.slot_count, capacity.cache_size, cache_dtype)
            for _ in list_conditions(model, batch.regions, search.guidance)
        ]
        for model in search.models
    ]
    return SearchModel(prefill, decode_step, caches, search.models[0].spec.vocabulary_size)
