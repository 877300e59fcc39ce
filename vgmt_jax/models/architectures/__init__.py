"""The shipped architectures, one in each file, and the construction of any registered one."""

from vgmt_jax.errors import UserError
from vgmt_jax.models.base import Model
from vgmt_jax.models.spec import ModelSpec
from vgmt_jax.registry import ARCHITECTURES
from vgmt_jax.settings import parse_config


def get_architecture(architecture: str, plugin: str = "") -> type[Model]:
    """Returns the class that is registered as `architecture`.

    Args:
        architecture: The registered name.
        plugin: The plugin to name in the error if no class is registered. It is never imported.
    """
    model_type = ARCHITECTURES.get(architecture, plugin)
    if not issubclass(model_type, Model):
        raise UserError(
            f"architecture {architecture!r} is {model_type.__name__}, which must subclass "
            "TranslationModel or Model"
        )
    return model_type


def build_model(spec: ModelSpec) -> Model:
    """Returns the unbound model for `spec`, with `spec.options` parsed into its `options_type`."""
    model_type = get_architecture(spec.architecture)
    if model_type.options_type is None:
        return model_type(spec)
    config_path = f"config.options.{spec.architecture}"
    options = parse_config(spec.options, model_type.options_type, config_path)
    return model_type(spec, options=options)
