"""Ensembles: several models that decode with the mean of their token probabilities."""

from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from vgmt_jax.errors import UserError
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures import get_architecture


def average_distributions(logits: Sequence[jax.Array], axis: int = -1) -> jax.Array:
    """Returns the logits of the members' mean distribution, with the vocabulary along `axis`."""
    if len(logits) == 1:
        return logits[0]
    log_probs = [jax.nn.log_softmax(member_logits, axis) for member_logits in logits]
    return jax.nn.logsumexp(jnp.stack(log_probs), axis=0)


def load_members(directories: Sequence[Path]) -> list[TrainedModel]:
    """Loads models that must take the same input. Their architectures and sizes may differ."""
    members = [TrainedModel.load(directory) for directory in directories]
    first_seen: dict[str, tuple[Path, object]] = {}
    for directory, member in zip(directories, members, strict=True):
        for name, value in _get_input_properties(member).items():
            other, expected = first_seen.setdefault(name, (directory, value))
            if value != expected:
                raise UserError(
                    f"{directory}: cannot translate together with {other}: their {name} differ"
                )
    return members


def get_primary_member(members: Sequence[TrainedModel]) -> TrainedModel:
    """Returns the first member that takes images, or else the first. Its input suits them all."""
    return max(members, key=_takes_images)


def _takes_images(member: TrainedModel) -> bool:
    return get_architecture(member.metadata.model.architecture).sees_pictures


def _get_input_properties(member: TrainedModel) -> dict[str, object]:
    """Returns the values that members must agree on, by their name in an error message."""
    metadata, spec = member.metadata, member.metadata.model
    properties: dict[str, object] = {
        "languages": (metadata.source, metadata.target, spec.languages),
        "vocabularies": (metadata.tokenizer, member.tokenizer.get_tokens()),
        "values of max_positions": spec.transformer.max_positions,
    }
    if _takes_images(member):
        properties["image features"] = spec.features
    return properties
