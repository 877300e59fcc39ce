"""Loads a JAX model's weights into its PyTorch port, or into a stock BART or mBART."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from vgmt_jax.errors import UserError, format_list
from vgmt_jax.model_io import ModelMetadata
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.base import Variables
from vgmt_jax.models.spec import IMAGE_LANGUAGE
from vgmt_jax.pytorch.weight_names import (
    BART_LAYER_RULES,
    BART_STACK_RULES,
    LEAF_RULES,
    Rules,
    Weights,
    apply_rules,
    flatten_variables,
    fold_language,
)

_BART_POSITION_OFFSET = 2  # BART's position embedding starts with two unused entries
_REGION_RULES: Rules = {r"^encoder/(projector|box_encoding)/": r"regions/\1/"}
# The shipped Transformer's weights. Any other path is the architecture's own, and keeps its name.
_TRANSFORMER_PATH = re.compile(
    r"(en|de)coder/(positions|embedding_norm|final_norm|layers_\d+/("
    r"(self|cross)_attention/(query|key|value|output)|(self|cross|feed_forward)_residual/norm|"
    r"feed_forward/(expand|contract)))/\w+"
)


def convert_weights(
    metadata: ModelMetadata, variables: Variables, port_keys: Collection[str]
) -> Weights:
    """Returns the weights that inference needs, by PyTorch key.

    Args:
        metadata: The model's metadata.
        variables: Its Flax variables, or a tree of the same structure.
        port_keys: The keys of the PyTorch model's state dictionary.

    Returns:
        The converted weights. One that the port lacks has the key that the port should define.
    """
    weights, optional_weights = _prepare_weights(metadata, variables)
    root_rules = _get_root_rules(metadata)
    # Flax names a list's modules `name_0`, and `nn.ModuleList` names them `name.0`.
    keys = {re.sub(r"\.(\d+)\b", r"_\1", key): key for key in port_keys}
    state = {}
    for path, weight in (optional_weights | weights).items():
        candidates = _list_candidate_keys(path, root_rules)
        matches = [keys[candidate] for candidate in candidates if candidate in keys]
        if matches:
            state[matches[0]] = weight
        elif path in weights:
            state[re.sub(r"(coder\.layers)_(\d+)", r"\1.\2", candidates[0])] = weight
    return state


def load_weights(model: Any, state: Mapping[str, np.ndarray]) -> None:
    """Sets every weight of `model`. A tied weight needs a value under only one of its keys.

    Raises:
        UserError: If a weight is missing, extra or of another shape.
    """
    port_name, port_state = type(model).__name__, model.state_dict()
    loaded = {port_state[key].data_ptr() for key in state if key in port_state}
    missing = [key for key in state if key not in port_state]
    extra = [
        key
        for key, tensor in port_state.items()
        if tensor.data_ptr() not in loaded and not key.endswith("num_batches_tracked")
    ]
    problems = []
    if missing:
        problems.append(
            f"lacks {format_list(missing)} (add it in add_parts, or list its submodule in the "
            "architecture's training_only)"
        )
    if extra:
        problems.append(f"has {format_list(extra)}, which the JAX model lacks")
    if problems:
        raise UserError(f"the PyTorch port {port_name} {' and '.join(problems)}")
    for key, weight in state.items():
        if weight.shape != tuple(port_state[key].shape):
            raise UserError(
                f"{key} has shape {tuple(port_state[key].shape)} in the PyTorch port {port_name}, "
                f"but the JAX model's weight has shape {weight.shape} in PyTorch's axis order"
            )
    tensors = {key: torch.tensor(weight) for key, weight in state.items()}
    model.load_state_dict(tensors, strict=False)


def _prepare_weights(metadata: ModelMetadata, variables: Variables) -> tuple[Weights, Weights]:
    """Returns, by Flax path, the weights that a port must have and those that it may have."""
    spec, model = metadata.model, build_model(metadata.model)
    weights = flatten_variables(variables)
    optional_weights = flatten_variables(variables, variables.keys() - {"params", "batch_stats"})
    for path in list(weights):
        if path.partition("/")[0] in model.training_only:
            optional_weights[path] = weights.pop(path)
    if IMAGE_LANGUAGE in spec.languages:
        image_language = spec.languages.index(IMAGE_LANGUAGE)
        language_embedding = weights["encoder/languages/embedding"]
        optional_weights["regions/language"] = language_embedding[image_language]

    stack_languages = {"encoder": metadata.source}
    if model.translates:
        stack_languages["decoder"] = metadata.target
        weights["final_logits_bias"] = weights.pop("word_bias")[None]
    for stack, language in stack_languages.items():
        path = f"{stack}/positions/embedding"
        if model.translates:
            weights[path] = fold_language(weights, stack, spec.languages.index(language))
        weights[path] = np.pad(weights[path], ((_BART_POSITION_OFFSET, 0), (0, 0)))
    return weights, optional_weights


def _get_root_rules(metadata: ModelMetadata) -> Rules:
    """Returns the rules that locate the embeddings, the encoder and the decoder in a port."""
    if not build_model(metadata.model).translates:
        return {r"^words/": "encoder/embed_tokens/", r"^encoder/languages/": "languages/"}
    is_shared = metadata.model.transformer.share_embeddings
    return {
        r"^words/": "model/shared/" if is_shared else "source_words/",
        r"^target_words/": "model/shared/",
        r"^(encoder|decoder)/": r"model/\1/",
    }


def _list_candidate_keys(path: str, root_rules: Rules) -> list[str]:
    """Returns the keys that a port may use for the weight at `path`, the expected one first."""
    flax_key = apply_rules(path, LEAF_RULES, root_rules)
    bart_key = apply_rules(
        path, LEAF_RULES, _REGION_RULES, BART_LAYER_RULES, BART_STACK_RULES, root_rules
    )
    if _TRANSFORMER_PATH.fullmatch(path):
        return [bart_key, flax_key]  # the second is for a layer that the port has replaced
    # The second is for an `nn.Parameter` named `scale`, for example. The third is for a submodule
    # that the port builds from BART's classes or `RegionEmbedding`, as `Aggregation` does.
    return [flax_key, apply_rules(path, root_rules), bart_key]
