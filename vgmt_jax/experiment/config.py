"""Loads a config file, fills in defaults, applies overrides and selects the stages to run."""

import contextlib
import difflib
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from ml_collections import ConfigDict

from vgmt_jax.errors import UserError
from vgmt_jax.experiment.schema import Experiment, build_experiment
from vgmt_jax.registry import ARCHITECTURES
from vgmt_jax.settings import parse_config

_PACKAGE = Path(__file__).parents[1]
_SHIPPED_DIRECTORIES = (_PACKAGE / "configs", _PACKAGE.parent / "configs")  # installed; a checkout


def load_config(name: str | Path, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a config with every setting filled in.

    Args:
        name: A shipped config's name or a `.py` file, optionally followed by `:<variant>`.
        overrides: New values by dotted key, such as `{"translation.epochs": 2}`. A string is
            parsed as the setting's type. Changing a stage's `objective` here adds that task's keys.

    Returns:
        A locked config: its values can be assigned, and a mistyped key raises an error. Its
        `options` have the settings of every registered architecture.
    """
    overrides = overrides or {}
    values = _read_config_file(*_split_variant(name)).to_dict()
    for key, value in overrides.items():  # these decide which other keys exist
        stage_name, _, field = key.partition(".")
        if field in ("objective", "architecture") and stage_name in _find_stages(values):
            values[stage_name] = values[stage_name] | {field: value}
    values = _fill_defaults(values)
    for key, value in overrides.items():
        _apply_override(values, key, value)
    values = _fill_defaults(values)
    for architecture in set(ARCHITECTURES.list_names()) - values["options"].keys():
        if options_type := ARCHITECTURES.get(architecture).options_type:
            with contextlib.suppress(UserError):  # an option that has no default
                defaults = parse_config({}, options_type, architecture)
                values["options"][architecture] = msgspec.to_builtins(defaults)
    return ConfigDict(values).lock()


def get_run_name(name: str | Path) -> str:
    """Returns the default work directory's name for a config, such as `vtlm-paper`."""
    file, variant = _split_variant(name)
    return f"{Path(file).stem}-{variant}" if variant else Path(file).stem


def list_settings(config: ConfigDict) -> dict[str, Any]:
    """Returns the value of each setting by dotted key, without unused architectures' options."""
    return flatten_config(_fill_defaults(config.to_dict()))


def parse_experiment(config: ConfigDict) -> Experiment:
    """Validates a config, and keeps only the stages that the last one's `init` leads back to."""
    values = config.to_dict()
    order, stages = list(values.get("stages", ())), _find_stages(values)
    if not order or not set(order) <= stages.keys():
        raise UserError(f"config.stages={','.join(order)} must be among {', '.join(stages)}")
    selected = [order[-1]]
    while stages[selected[0]].get("init") in order[: order.index(selected[0])]:
        selected.insert(0, stages[selected[0]]["init"])
    return _build_with_stages(values, selected)


def flatten_config(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of nested mappings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten_config(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _split_variant(name: str | Path) -> tuple[str, str]:
    match = re.fullmatch(r"(.*):(\w+)", str(name))
    return (match[1], match[2]) if match else (str(name), "")


def _read_config_file(file: str, variant: str) -> ConfigDict:
    directory = next(filter(Path.is_dir, _SHIPPED_DIRECTORIES))
    shipped = {path.stem: path for path in sorted(directory.glob("*.py"))}
    path = Path(file).expanduser() if file.endswith(".py") else shipped.get(file)
    if path is None or not path.is_file():
        raise UserError(f"{file}: no such config; give a .py file or one of {', '.join(shipped)}")
    namespace = runpy.run_path(str(path))
    if "get_config" not in namespace:
        raise UserError(f"{path}: a config file must define get_config(variant)")
    if not variant:
        return ConfigDict(namespace["get_config"]())
    variants = namespace.get("VARIANTS", [variant])
    if variant not in variants:
        choices = ", ".join(f"`:{name}`" for name in variants)
        raise UserError(f"{file}: has no variant {variant!r}; choose one of {choices}")
    return ConfigDict(namespace["get_config"](variant))


def _find_stages(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the config's top-level entries that define a stage, whether or not it runs."""
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, dict) and "objective" in value
    }


def _build_with_stages(values: Mapping[str, Any], stage_names: list[str]) -> Experiment:
    stages = _find_stages(values)
    shared = {key: value for key, value in values.items() if key not in stages}
    return build_experiment(shared | {"stages": {name: stages[name] for name in stage_names}})


def _fill_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a validated copy of a config's values, with every missing key at its default."""
    filled = msgspec.to_builtins(_build_with_stages(values, list(_find_stages(values))))
    stages = filled.pop("stages")
    return filled | stages | {"stages": tuple(values.get("stages", stages))}


def _apply_override(values: dict[str, Any], key: str, value: Any) -> None:
    settings = flatten_config(values)
    if key not in settings:
        similar = difflib.get_close_matches(key, settings, n=1)
        hint = f"; did you mean --config.{similar[0]}?" if similar else ""
        raise UserError(f"--config.{key}: no such setting{hint}")
    *parents, field = key.split(".")
    for parent in parents:
        values = values[parent]
    values[field] = (
        _parse_value(key, value, settings[key]) if isinstance(value, str | Path) else value
    )


def _parse_value(key: str, value: str | Path, current: object) -> object:
    """Parses text as the type of the setting's current value; the schema converts the rest."""
    text = str(value)
    if isinstance(current, tuple | list):
        return tuple(filter(None, text.split(",")))
    try:
        if isinstance(current, bool):
            return msgspec.convert(text, bool, strict=False)
        if isinstance(current, int | float):
            return type(current)(text)
    except ValueError:
        type_name = type(current).__name__
        raise UserError(f"--config.{key}: {text!r} is not of type {type_name}") from None
    return None if text == "None" and current is None else text
