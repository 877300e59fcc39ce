"""Forced decoding: the log-probabilities of given translations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from vgmt_jax.data.examples import Examples, Layout, check_lengths, make_examples
from vgmt_jax.data.records import Batch
from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.batching import map_batched
from vgmt_jax.decoding.ensemble import average_distributions
from vgmt_jax.decoding.guidance import NO_GUIDANCE, apply_guidance, list_conditions
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.base import Model, Variables
from vgmt_jax.objectives.translation import shift_labels
from vgmt_jax.ops.cross_entropy import cross_entropy


class TokenLogProbs(NamedTuple):
    """The tokens of a translation, ending with `</s>`, and their natural log-probabilities."""

    tokens: list[str]
    log_probs: np.ndarray  # float32 [tokens]


def encode_split(trained: TrainedModel, split: Split, *, joined: bool = False) -> Examples:
    """Tokenizes every sentence pair of a split. A sentence that is too long is a UserError.

    Args:
        trained: The model whose tokenizer and length limit apply.
        split: The sentence pairs.
        joined: Whether source and target form one input, as for a masked language model.
    """
    spec = trained.metadata.model
    max_positions = spec.transformer.max_positions
    for side in (0, 1):
        token_ids = split.encode(trained.tokenizer, side)
        check_lengths(token_ids, max_positions, split.origin, split.line_numbers)
    layout: Layout = "joined" if joined else "pair"
    return make_examples(split, layout, trained.tokenizer, spec.languages, max_positions)[0]


def compute_log_probs(
    members: Sequence[TrainedModel], split: Split, guidance: float = NO_GUIDANCE
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the targets' (log_probs, lengths), each [examples]. Both count the final `</s>`."""
    log_probs, lengths = _map_split(_sum_log_probs, members, split, guidance)
    return np.array(log_probs), lengths


def compute_token_log_probs(
    members: Sequence[TrainedModel], split: Split, guidance: float = NO_GUIDANCE
) -> list[TokenLogProbs]:
    """Returns the log-probability of every token of each target."""
    vocabulary = members[0].tokenizer.get_tokens()
    outputs, lengths = _map_split(_compute_token_losses, members, split, guidance)
    return [
        TokenLogProbs([vocabulary[label] for label in labels[:length].tolist()], -losses[:length])
        for (labels, losses), length in zip(outputs, lengths, strict=True)
    ]


def compute_sentence_losses(
    members: Sequence[TrainedModel], split: Split, guidance: float = NO_GUIDANCE
) -> np.ndarray:
    """Returns each target's negative log-probability per token (log perplexity), [examples]."""
    log_probs, lengths = compute_log_probs(members, split, guidance)
    return -log_probs / lengths


def _map_split(
    compute: Callable[..., Any], members: Sequence[TrainedModel], split: Split, guidance: float
) -> tuple[list[Any], np.ndarray]:
    """Returns each example's output of `compute`, and the target lengths [examples]."""
    models = tuple(build_model(member.metadata.model) for member in members)
    examples = encode_split(members[0], split)
    variables = [member.variables for member in members]
    store = split.store if any(model.sees_pictures for model in models) else None
    compute_batch = functools.partial(compute, models, guidance=guidance)
    outputs = map_batched(examples, store, compute_batch, variables)
    return outputs, examples.get_lengths()[:, 1]


@functools.partial(jax.jit, static_argnames=("models", "guidance"))
def _compute_token_losses(
    models: tuple[Model, ...], variables: Sequence[Variables], batch: Batch, guidance: float
) -> tuple[jax.Array, jax.Array]:
    """Returns the labels and their negative log-probabilities, each [batch, length]."""
    assert batch.target is not None
    logits = []
    for model, tree in zip(models, variables, strict=True):
        conditions = list_conditions(model, batch.regions, guidance)
        outputs = [model.bind(tree)(batch._replace(regions=regions)) for regions in conditions]
        logits.append(apply_guidance(outputs, guidance))
    labels = shift_labels(batch.target)
    return labels, cross_entropy(average_distributions(logits), labels)


@functools.partial(jax.jit, static_argnames=("models", "guidance"))
def _sum_log_probs(
    models: tuple[Model, ...],
    variables: Sequence[Variables],
    batch: Batch,
    guidance: float = NO_GUIDANCE,
) -> jax.Array:
    """Returns the log-probability of each target, [batch]."""
    assert batch.target is not None
    _, losses = _compute_token_losses(models, variables, batch, guidance)
    return -losses.sum(axis=1, where=batch.target.segments > 0)
