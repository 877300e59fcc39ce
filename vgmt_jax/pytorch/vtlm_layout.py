"""Converts between Flax variables and the state dictionaries of VTLM's original code."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from flax import traverse_util

from vgmt_jax.errors import UserError, format_list
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.base import Variables
from vgmt_jax.models.spec import ModelSpec
from vgmt_jax.pytorch import weight_names

type State = dict[str, np.ndarray]  # keys start with `encoder.` or `decoder.`
FEATURE_WIDTH, NUM_LABELS, NUM_REGIONS = 1536, 601, 36  # of VTLM's detector
# VTLM's flag for each field of `DropoutRates`.
DROPOUT_FLAGS = {"hidden": "dropout", "attention": "attention_dropout", "regions": "visual_dropout"}
_BOX_BIAS = "regional_encodings.linear.bias"  # some checkpoints lack it


def to_vtlm_state(spec: ModelSpec, variables: Variables, unused: Mapping[str, np.ndarray]) -> State:
    """Returns the weights under VTLM's keys.

    Args:
        spec: The model's spec.
        variables: Its Flax variables.
        unused: The tensors of an imported checkpoint that the model never reads. If it is empty,
            zeros stand in for them.
    """
    state = {
        _get_vtlm_key(path, spec): weight
        for path, weight in weight_names.flatten_variables(variables).items()
    }
    for stack in _get_stacks(spec):
        state.setdefault(f"{stack}.embeddings.weight", state["encoder.embeddings.weight"])
        state[f"{stack}.pred_layer.proj.weight"] = state[f"{stack}.embeddings.weight"]
    if not unused:
        shapes = _get_auxiliary_shapes(spec)
        unused = {key: np.zeros(shape, np.float32) for key, shape in shapes.items()}
    state = {**unused, **state}
    box_bias_keys = [key for key in state if key.endswith(_BOX_BIAS)]
    if not any(state[key].any() for key in box_bias_keys):
        for key in box_bias_keys:
            del state[key]
    return state


def from_vtlm_state(spec: ModelSpec, state: State, checkpoint: Path) -> tuple[Variables, State]:
    """Returns the Flax variables, and the tensors of `state` that the model does not use.

    Raises:
        UserError: If a weight is missing, extra or of another shape. It names `checkpoint`.
    """
    state, params, missing = dict(state), {}, []
    for stack in _get_stacks(spec):
        output_key, embedding_key = f"{stack}.pred_layer.proj.weight", f"{stack}.embeddings.weight"
        output_weight = state.pop(output_key, None)
        if output_weight is None:
            missing.append(output_key)
        elif not np.array_equal(output_weight, state.get(embedding_key, output_weight)):
            raise UserError(f"{checkpoint}: {output_key} is not tied to {embedding_key}")
    shapes = build_model(spec).get_variable_shapes()["params"]
    for path, expected in traverse_util.flatten_dict(shapes, sep="/").items():
        key, axes = _get_vtlm_key(path, spec), weight_names.get_torch_axes(path, expected.ndim)
        expected_shape = tuple(expected.shape[axis] for axis in axes)
        if key.endswith(_BOX_BIAS):
            state.setdefault(key, np.zeros(expected_shape, np.float32))
        weight = state.pop(key, None)
        if weight is None:
            missing.append(key)
        elif weight.shape != expected_shape:
            raise UserError(f"{checkpoint}: {key} has shape {weight.shape}, not {expected_shape}")
        else:
            params[path] = weight.transpose(np.argsort(axes))
    if missing:
        raise UserError(f"{checkpoint}: lacks {len(missing)} weights ({format_list(missing)})")
    extra = sorted(state.keys() - _get_auxiliary_shapes(spec).keys())
    if extra:
        raise UserError(f"{checkpoint}: has {len(extra)} unexpected weights ({format_list(extra)})")
    return {"params": traverse_util.unflatten_dict(params, sep="/")}, state


def _get_stacks(spec: ModelSpec) -> tuple[str, ...]:
    return ("encoder", "decoder") if build_model(spec).translates else ("encoder",)


def _get_vtlm_key(path: str, spec: ModelSpec) -> str:
    if path == "word_bias":
        return f"{_get_stacks(spec)[-1]}.pred_layer.proj.bias"
    return weight_names.apply_rules(path, weight_names.VTLM_RULES)


def _get_auxiliary_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the visual layers and heads, which every stack has, used or not."""
    width, features = spec.transformer.width, spec.features
    num_labels = len(features.labels) if features and features.labels else NUM_LABELS
    shapes = {
        "projector.linear.weight": (width, features.width if features else FEATURE_WIDTH),
        "projector.linear.bias": (width,),
        "regional_encodings.linear.weight": (width, 4),
        _BOX_BIAS: (width,),
        "img_pred_layer.proj.weight": (num_labels, width),
        "img_pred_layer.proj.bias": (num_labels,),
        "pred_layer.proj.bias": (spec.vocabulary_size,),
    }
    return {f"{stack}.{key}": shape for stack in _get_stacks(spec) for key, shape in shapes.items()}
