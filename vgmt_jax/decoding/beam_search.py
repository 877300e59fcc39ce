"""Beam search over any function from tokens to logits. A beam of 1 is greedy search.

Slots. The search is one `while_loop` over a fixed number of slots, each of which holds the beam of
one sentence. When a sentence is done, its slot is refilled with the next sentence (continuous
batching), so no step waits for the longest output of a batch. Sentences never affect one another.

The shared cache. The hypotheses of a beam have most of their prefix in common, so a slot has one
key-value cache for all of them. Each hypothesis has a boolean mask of the cache entries that hold
its prefix. Reordering the beam gathers only these masks, and never the cache. An entry that is in
no mask is free, and is reused. If a slot runs out of free entries, its sentence is reported as not
done, and the caller searches it again with a larger cache.

Each iteration:
  1. Prefill: encode pending sentences into free slots.
  2. Assign each hypothesis a free cache entry, and run the decoder on its last token.
  3. Keep the `beam` best continuations, and record the hypotheses that end here.
  4. Copy the results of the sentences that are done out of their slots.
Steps 2 to 4 repeat a fixed number of times, in which an accelerator never waits for the host.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from vgmt_jax.data.records import DecodeInputs
from vgmt_jax.ops.top_k import BeamTopK, compute_beam_top_k
from vgmt_jax.settings import SearchSettings
from vgmt_jax.tokenization.tokenizer import EOS, NUM_SPECIAL_TOKENS, PAD

# The stopping bound assumes that a live hypothesis gets this many more tokens with probability 1.
LOOKAHEAD_TOKENS = 3


class FinishedHypotheses(NamedTuple):
    """Each sentence's best outputs, best first. If there are too few, the rest score -inf."""

    tokens: jax.Array  # [sentences, num_hypotheses, max_length]; the first `lengths` are valid
    lengths: jax.Array  # [sentences, num_hypotheses], without the final `</s>`
    scores: jax.Array  # [sentences, num_hypotheses]


class SearchModel(NamedTuple):
    """The model, as the search calls it. Memory and cache are pytrees with a leading slot axis.

    Attributes:
        prefill: Maps sentence indices [prefill_batch_size] to their memory, which is constant.
        decode_step: Maps (inputs, memory, cache) to (logits [vocabulary, slots, beam], cache).
        cache: The initial cache. A refilled slot is not cleared: the masks exclude stale entries.
        vocabulary_size: The number of tokens. Any further logits are padding.
    """

    prefill: Callable[[jax.Array], Any]
    decode_step: Callable[[DecodeInputs, Any, Any], tuple[jax.Array, Any]]
    cache: Any
    vocabulary_size: int


class SearchCapacity(NamedTuple):
    """The static sizes of a search."""

    slot_count: int  # sentences that are searched at once
    prefill_batch_size: int  # sentences that are encoded at once, when so many slots are free
    cache_size: int  # entries in the cache of one slot
    max_length: int  # an upper bound of `max_lengths`
    steps_per_iteration: int = 1  # decoder steps between two prefills


class _SlotState(NamedTuple):
    sentence_indices: jax.Array  # [slots]
    is_active: jax.Array  # [slots]
    max_lengths: jax.Array  # [slots]
    positions: jax.Array  # [slots]: the number of tokens generated
    finished_counts: jax.Array  # [slots]: the number of hypotheses that have ended
    tokens: jax.Array  # [slots, beam, max_length + 1], starting with `</s>`
    cache_mask: jax.Array  # [slots, beam, cache_size]: the entries of each hypothesis's prefix
    log_probs: jax.Array  # [slots, beam]
    finished: FinishedHypotheses


class _SearchState(NamedTuple):
    next_sentence: jax.Array  # the index of the first sentence that has not had a slot
    slots: _SlotState
    memory: Any
    cache: Any
    results: tuple[FinishedHypotheses, jax.Array]  # what `beam_search` returns


def beam_search(
    model: SearchModel,
    max_lengths: jax.Array,
    capacity: SearchCapacity,
    settings: SearchSettings,
    num_hypotheses: int = 1,
    *,
    normalize: bool = True,
) -> tuple[FinishedHypotheses, jax.Array]:
    """Finds each sentence's best outputs of 1 to `max_lengths` tokens.

    Args:
        model: The encoder, the decoder and the initial cache.
        max_lengths: [sentences]. Padding sentences have 0, and must come last.
        capacity: The static sizes.
        settings: The beam size and the length penalty.
        num_hypotheses: The number of outputs to return per sentence.
        normalize: Whether to normalize the logits. Without that, a beam of 1 finds the same
            outputs, but their scores are meaningless.

    Returns:
        The outputs, and `is_done` [sentences], which is false where the cache was too small.
    """
    sentence_count = (max_lengths > 0).sum()
    out_of_range = len(max_lengths)  # a sentence index that reads 0 and writes nothing
    prefill_batch_size = capacity.prefill_batch_size

    def init_slots(sentence_indices: jax.Array) -> _SlotState:
        lengths = max_lengths.at[sentence_indices].get(mode="fill", fill_value=0)
        return _init_slots(sentence_indices, lengths, capacity, settings.beam, num_hypotheses)

    def can_prefill(state: _SearchState) -> jax.Array:
        has_free_slots = (~state.slots.is_active).sum() >= prefill_batch_size
        return (state.next_sentence < sentence_count) & has_free_slots

    def prefill(state: _SearchState) -> _SearchState:
        indices = state.next_sentence + jnp.arange(prefill_batch_size)
        free_slots = jnp.flatnonzero(~state.slots.is_active, size=prefill_batch_size)
        updates = init_slots(indices), model.prefill(indices.clip(max=sentence_count - 1))
        slots, memory = _scatter((state.slots, state.memory), free_slots, updates)
        next_sentence = state.next_sentence + prefill_batch_size
        return state._replace(next_sentence=next_sentence, slots=slots, memory=memory)

    def should_continue(state: _SearchState) -> jax.Array:
        return (state.next_sentence < sentence_count) | state.slots.is_active.any()

    def run_step(_: int, state: _SearchState) -> _SearchState:
        inputs = _make_decode_inputs(state.slots)
        logits, cache = model.decode_step(inputs, state.memory, state.cache)
        slots = state.slots._replace(cache_mask=inputs.cache_mask)
        regular_ids = range(NUM_SPECIAL_TOKENS, model.vocabulary_size)
        live, offsets = compute_beam_top_k(
            logits, slots.log_probs, regular_ids, normalize=normalize
        )
        slots, is_done = _extend_beams(slots, live, logits[EOS] + offsets, settings)
        has_stopped = state.slots.is_active & ~slots.is_active
        indices = jnp.where(has_stopped, slots.sentence_indices, out_of_range)
        results = _scatter(state.results, indices, (slots.finished, is_done))
        return state._replace(slots=slots, cache=cache, results=results)

    def run_iteration(state: _SearchState) -> _SearchState:
        state = jax.lax.while_loop(can_prefill, prefill, state)
        return jax.lax.fori_loop(0, capacity.steps_per_iteration, run_step, state)

    memory_shapes = jax.eval_shape(model.prefill, jnp.arange(prefill_batch_size))
    initial_state = _SearchState(
        next_sentence=jnp.int32(0),
        slots=init_slots(jnp.full(capacity.slot_count, out_of_range)),
        memory=jax.tree.map(
            lambda x: jnp.zeros((capacity.slot_count, *x.shape[1:]), x.dtype), memory_shapes
        ),
        cache=model.cache,
        results=(init_slots(jnp.arange(len(max_lengths))).finished, max_lengths == 0),
    )
    return jax.lax.while_loop(should_continue, run_iteration, initial_state).results


def _init_slots(
    sentence_indices: jax.Array,
    max_lengths: jax.Array,
    capacity: SearchCapacity,
    beam: int,
    num_hypotheses: int,
) -> _SlotState:
    slot_count = len(sentence_indices)
    return _SlotState(
        sentence_indices,
        is_active=max_lengths > 0,
        max_lengths=max_lengths,
        positions=jnp.zeros(slot_count, int),
        finished_counts=jnp.zeros(slot_count, int),
        tokens=jnp.full((slot_count, beam, capacity.max_length + 1), EOS),
        cache_mask=jnp.zeros((slot_count, beam, capacity.cache_size), bool),
        # All prefixes are equal at first, so only one is live.
        log_probs=jnp.full((slot_count, beam), -jnp.inf).at[:, 0].set(0),
        finished=FinishedHypotheses(
            tokens=jnp.full((slot_count, num_hypotheses, capacity.max_length), PAD),
            lengths=jnp.zeros((slot_count, num_hypotheses), int),
            scores=jnp.full((slot_count, num_hypotheses), -jnp.inf),
        ),
    )


def _make_decode_inputs(slots: _SlotState) -> DecodeInputs:
    """Returns each hypothesis's last token, and assigns it a free cache entry."""
    _, beam, cache_size = slots.cache_mask.shape
    is_used = slots.cache_mask.any(axis=1)  # [slots, cache_size]
    _, cache_indices = jax.lax.top_k(jnp.where(is_used, 0.0, 1.0), beam)  # [slots, beam]
    last_tokens = jnp.take_along_axis(slots.tokens, slots.positions[:, None, None], axis=2)[..., 0]
    cache_mask = slots.cache_mask | (jnp.arange(cache_size) == cache_indices[..., None])
    return DecodeInputs(last_tokens, slots.positions, cache_indices, cache_mask)


def _extend_beams(
    slots: _SlotState, live: BeamTopK, eos_log_probs: jax.Array, settings: SearchSettings
) -> tuple[_SlotState, jax.Array]:
    """Extends each beam by one token.

    Args:
        slots: The state before the step.
        live: The best continuations with a regular token.
        eos_log_probs: The log-probability of each prefix followed by `</s>`, [slots, beam].
        settings: The length penalty.

    Returns:
        The new state, and `is_done` [slots]. A slot that is neither done nor active has run out
        of cache entries.
    """
    slot_count, beam, buffer_length = slots.tokens.shape
    slots = _finish_hypotheses(slots, eos_log_probs, live.log_probs, settings)
    is_done = _is_done(slots, live.log_probs, settings)

    # Each continuation inherits its prefix's tokens and cache mask: [slots, beam, ...].
    parents = jnp.arange(slot_count)[:, None], live.beam_indices
    is_next_position = jnp.arange(buffer_length) == slots.positions[:, None, None] + 1
    tokens = jnp.where(is_next_position, live.token_ids[..., None], slots.tokens[parents])
    cache_mask = slots.cache_mask[parents]

    free_entry_counts = (~cache_mask.any(axis=1)).sum(axis=1)  # [slots]
    is_active = slots.is_active & ~is_done & (free_entry_counts >= beam)
    slots = slots._replace(
        is_active=is_active,
        positions=slots.positions + is_active,
        tokens=tokens,
        cache_mask=cache_mask,
        log_probs=live.log_probs,
    )
    return slots, is_done


def _finish_hypotheses(
    slots: _SlotState, eos_log_probs: jax.Array, live_log_probs: jax.Array, settings: SearchSettings
) -> _SlotState:
    """Records the hypotheses that end at this step. Both arrays are [slots, beam].

    A hypothesis ends if its `</s>` is among the `beam` best candidates, or at its maximum length.
    An empty hypothesis never ends.
    """
    beam = eos_log_probs.shape[1]
    positions = slots.positions[:, None]
    candidates = jnp.concatenate([live_log_probs, eos_log_probs], axis=1)  # [slots, 2 * beam]
    eos_ranks = (candidates[:, None, :] > eos_log_probs[..., None]).sum(axis=-1)  # [slots, beam]
    is_at_max_length = slots.positions == slots.max_lengths
    can_end = ((eos_ranks < beam) | is_at_max_length[:, None]) & (positions > 0)
    scores = eos_log_probs / (positions + 1.0) ** settings.length_penalty
    scores = jnp.where(can_end, scores, -jnp.inf)
    ended = FinishedHypotheses(slots.tokens[..., 1:], positions.repeat(beam, axis=1), scores)
    return slots._replace(
        finished=_merge_finished(slots.finished, ended),
        finished_counts=slots.finished_counts + (scores > -jnp.inf).sum(axis=1),
    )


def _is_done(slots: _SlotState, live_log_probs: jax.Array, settings: SearchSettings) -> jax.Array:
    """Returns which slots meet a stopping criterion, [slots].

    A slot is done at its maximum length, when no live hypothesis could enter the results within
    `LOOKAHEAD_TOKENS`, or when 2 * `beam` - 1 hypotheses have ended. Stopping at the usual `beam`
    hypotheses lowers BLEU.
    """
    beam = live_log_probs.shape[1]
    lengths = jnp.minimum(slots.max_lengths, slots.positions + LOOKAHEAD_TOKENS) + 1.0
    # Not `live_log_probs[:, 0]`: XLA would fuse that slice into the top-k, and then sort in full.
    score_bound = live_log_probs.max(axis=1) / lengths**settings.length_penalty
    return (
        (slots.positions == slots.max_lengths)
        | (slots.finished_counts >= 2 * beam - 1)
        | (slots.finished.scores.min(axis=1) > score_bound)
    )


def _merge_finished(old: FinishedHypotheses, new: FinishedHypotheses) -> FinishedHypotheses:
    """Returns the best hypotheses of both, as many per slot as `old` has."""
    merged = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), old, new)
    _, indices = jax.lax.top_k(merged.scores, old.scores.shape[1])
    return jax.tree.map(lambda array: array[jnp.arange(len(indices))[:, None], indices], merged)


def _scatter(tree: Any, indices: jax.Array, updates: Any) -> Any:
    """Writes `updates` along the first axis of each leaf. Indices out of range are dropped."""
    return jax.tree.map(lambda old, new: old.at[indices].set(new, mode="drop"), tree, updates)
