"""Top-k over a beam's log-probabilities, which never materializes or sorts all of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ROW_COUNT = 32  # a vocabulary axis that is a multiple of this needs no padding at each step


class BeamTopK(NamedTuple):
    """The `beam` best continuations of each sentence, best first. All are [batch, beam]."""

    log_probs: jax.Array  # of the prefix and the token together
    beam_indices: jax.Array  # the prefix that is continued
    token_ids: jax.Array


def compute_beam_top_k(
    logits: jax.Array, prefix_log_probs: jax.Array, allowed_ids: range, *, normalize: bool = True
) -> tuple[BeamTopK, jax.Array]:
    """Computes `jax.lax.top_k` of `log_softmax(logits) + prefix_log_probs` over beam and tokens.

    The vocabulary is reshaped to a table of `ROW_COUNT` rows. The k best entries lie in the k
    columns with the highest maxima, and those maxima are far cheaper than a full top-k.

    Args:
        logits: [vocabulary, batch, beam]. k is the size of the beam axis.
        prefix_log_probs: [batch, beam].
        allowed_ids: Consecutive token ids. Lower ids count in the softmax but are not selected.
            Higher ids are padding, whose logits must be below all others.
        normalize: If false, the maximum logit replaces the softmax's normalizer. That preserves
            the order of one prefix's continuations, which is all that greedy search needs.

    Returns:
        The continuations, and offsets [batch, beam] such that `logits + offsets` is the
        log-probability of every continuation.
    """
    vocabulary_size, batch_size, beam = logits.shape
    padding = ((0, -vocabulary_size % ROW_COUNT), (0, 0), (0, 0))
    table = jnp.pad(logits, padding, constant_values=-jnp.inf)
    table = table.reshape(ROW_COUNT, -1, batch_size, beam)
    column_count = table.shape[1]

    # The barrier keeps XLA from reducing the whole table again for the normalizer.
    column_maxima = jax.lax.optimization_barrier(table.max(axis=0))  # [columns, batch, beam]
    normalizers = column_maxima.max(axis=0)
    if normalize:
        normalizers += jnp.log(jnp.exp(table - normalizers).sum(axis=(0, 1)))
    offsets = prefix_log_probs - normalizers

    # Select the best columns, [batch, beam].
    column_maxima = _exclude_low_ids(column_maxima, table, allowed_ids.start)
    column_log_probs = (column_maxima + offsets).transpose(1, 2, 0).reshape(batch_size, -1)
    _, flat_columns = jax.lax.top_k(column_log_probs, beam)
    beam_indices, columns = jnp.divmod(flat_columns, column_count)

    # Select the best entries of those columns, which are [batch, beam, rows].
    batch_indices = jnp.arange(batch_size)[:, None]
    token_ids = columns[..., None] + column_count * jnp.arange(ROW_COUNT)
    flat_table = table.reshape(-1, batch_size, beam)
    log_probs = flat_table[token_ids, batch_indices[..., None], beam_indices[..., None]]
    log_probs += offsets[batch_indices, beam_indices, None]
    is_allowed = (token_ids >= allowed_ids.start) & (token_ids < allowed_ids.stop)
    log_probs = jnp.where(is_allowed, log_probs, -jnp.inf)
    top_log_probs, indices = jax.lax.top_k(log_probs.reshape(batch_size, -1), beam)
    # The modulo keeps a padding entry, selected only at -inf, inside the vocabulary.
    token_ids = token_ids.reshape(batch_size, -1)[batch_indices, indices] % allowed_ids.stop
    beam_indices = beam_indices[batch_indices, indices // ROW_COUNT]
    return BeamTopK(top_log_probs, beam_indices, token_ids), offsets


def _exclude_low_ids(column_maxima: jax.Array, table: jax.Array, min_id: int) -> jax.Array:
    """Recomputes the maxima of the columns that hold an id below `min_id`, without those ids."""
    column_count = table.shape[1]
    count = min(min_id, column_count)
    token_ids = column_count * np.arange(ROW_COUNT)[:, None] + np.arange(count)
    allowed = jnp.where((token_ids >= min_id)[..., None, None], table[:, :count], -jnp.inf)
    return column_maxima.at[:count].set(allowed.max(axis=0))
