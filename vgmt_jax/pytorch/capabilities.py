"""Determines which formats can express a model without a port. It does not import PyTorch."""

from vgmt_jax.models.architectures import build_model, get_architecture
from vgmt_jax.models.spec import ModelSpec

_BART_NORM_EPSILON = 1e-5
VTLM_NORM_EPSILON = 1e-12


def is_standard_transformer(spec: ModelSpec) -> bool:
    """Returns the architecture's own declaration.

    An inherited one does not count, because a subclass may compute something else with the same
    weights.
    """
    return vars(get_architecture(spec.architecture)).get("is_standard_transformer", False)


def is_text_transformer(spec: ModelSpec) -> bool:
    """Returns whether the model is a standard text-only encoder-decoder."""
    model = build_model(spec)
    return is_standard_transformer(spec) and model.translates and not model.sees_pictures


def fits_stock_bart(spec: ModelSpec) -> bool:
    """Returns whether stock BART (post-norm) or mBART (pre-norm) computes the model."""
    settings = spec.transformer
    has_bart_epsilon = settings.norm_epsilon == _BART_NORM_EPSILON
    return is_text_transformer(spec) and settings.share_embeddings and has_bart_epsilon


def fits_stock_xlm(spec: ModelSpec) -> bool:
    """Returns whether stock XLM computes the model on text."""
    return not build_model(spec).translates and find_xlm_mismatch(spec) is None


def find_xlm_mismatch(spec: ModelSpec) -> str | None:
    """Returns why XLM's layers, which VTLM's code also uses, cannot compute the model, or None."""
    settings = spec.transformer
    if not is_standard_transformer(spec):
        return f"it has no {spec.architecture} architecture"
    if settings.norm != "post":
        return f"its layers are post-norm, as in the :paper configs, but model.norm={settings.norm}"
    if settings.feed_forward != 4 * settings.width:
        return (
            f"its feed-forward size is 4 * model.width = {4 * settings.width}, but "
            f"model.feed_forward={settings.feed_forward}"
        )
    return None
