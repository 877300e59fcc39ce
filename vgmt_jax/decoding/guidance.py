"""Classifier-free guidance: extrapolates from a model's text-only prediction to its multimodal one.

The guided distribution is the softmax of `text + guidance * (multimodal - text)`, on
log-probabilities. Their normalizers only shift that sum, so logits give the same distribution. The
output layer is affine and the two weights sum to 1, so its inputs do too.
"""

import math
import numbers
from collections.abc import Sequence

import jax

from vgmt_jax.data.records import Regions
from vgmt_jax.errors import UserError
from vgmt_jax.models.base import Model

NO_GUIDANCE = 1.0


def check_guidance(guidance: object, models: Sequence[Model]) -> None:
    """Raises UserError unless `guidance` is valid for the ensemble of `models`."""
    if not isinstance(guidance, numbers.Real) or not 0 <= float(guidance) < math.inf:
        raise UserError(f"guidance must be a finite number of at least 0, not {guidance!r}")
    if guidance != NO_GUIDANCE and not any(model.sees_pictures for model in models):
        raise UserError(
            f"guidance={guidance} needs a model that takes images, but the architecture "
            f"{models[0].spec.architecture!r} takes none"
        )


def list_conditions(model: Model, regions: Regions | None, guidance: float) -> list[Regions | None]:
    """Returns the regions of each forward pass: `regions`, then None if guidance has an effect."""
    if guidance == NO_GUIDANCE or regions is None or not model.sees_pictures:
        return [regions]
    return [regions, None]


def apply_guidance(outputs: Sequence[jax.Array], guidance: float) -> jax.Array:
    """Combines the logits, or the output layer's inputs, of the passes of `list_conditions`."""
    if len(outputs) == 1:
        return outputs[0]
    multimodal, text = (output.astype("float32") for output in outputs)
    return text + guidance * (multimodal - text)
