"""Initializing one model from another's weights (thesis, section 4.5.1)."""

import logging
import re
from collections.abc import Collection

from flax import traverse_util

from vgmt_jax.errors import UserError
from vgmt_jax.models.base import Variables

logger = logging.getLogger(__name__)

type WeightPath = tuple[str, ...]  # (collection, submodule, ..., weight)

_TO_ENCODER = {"decoder": "encoder", "target_words": "words"}
_TO_SELF_ATTENTION = {"cross_attention": "self_attention", "cross_residual": "self_residual"}
# Submodules whose output the rest of their parent was trained on: list entries and the last norm.
_SEQUENTIAL_SUBMODULE = re.compile(r".+_\d+|final_norm")


def warm_start(initial: Variables, trained: Variables, *, copy_attention: bool) -> Variables:
    """Loads each weight from the same path in `trained`, or a decoder's from its encoder.

    Logs the submodules that were loaded, initialized and dropped.

    Args:
        initial: Newly initialized variables. A weight with no counterpart keeps this value.
        trained: The variables of the init model.
        copy_attention: Whether cross-attention and its norm, if `trained` has none, are loaded from
            the same layer's self-attention and its norm.

    Returns:
        Variables with the structure of `initial`.

    Raises:
        UserError: A shape differs, or the loaded weights depend on one that would be dropped.
    """
    trained_weights = traverse_util.flatten_dict(trained)
    renames = _TO_ENCODER | (_TO_SELF_ATTENTION if copy_attention else {})
    variables, source_paths = {}, {}
    for path, weight in traverse_util.flatten_dict(initial).items():
        source_path = (
            path if path in trained_weights else tuple(renames.get(key, key) for key in path)
        )
        variables[path] = trained_weights.get(source_path, weight)
        if variables[path].shape != weight.shape:
            raise UserError(
                f"the weight {'/'.join(path[1:])} has shape {variables[path].shape} in the init "
                f"model but {weight.shape} in the config"
            )
        if source_path in trained_weights:
            source_paths[path] = source_path
    dropped = _find_subtrees(trained_weights.keys() - source_paths.values(), trained_weights)
    _check_dropped_subtrees(dropped, initial)
    logger.info(
        "warm start: loaded %s; initialized %s; dropped %s",
        _format_subtrees(_find_subtrees(source_paths, variables)),
        _format_subtrees(_find_subtrees(variables.keys() - source_paths.keys(), variables)),
        _format_subtrees(dropped),
    )
    return traverse_util.unflatten_dict(variables)


def _check_dropped_subtrees(dropped: Collection[WeightPath], initial: Variables) -> None:
    """Allows dropping a head, an input projection or a network, but not a layer of a stack."""
    if ("target_words",) in dropped and "decoder" in initial["params"]:
        raise UserError(
            "model.share_embeddings is True in the config but False in the init model, whose "
            "target embedding (target_words) would be dropped; add "
            "--config.model.share_embeddings=False"
        )
    required = [
        path for path in dropped if len(path) > 1 and _SEQUENTIAL_SUBMODULE.fullmatch(path[-1])
    ]
    if required:
        raise UserError(
            f"the config has no {_format_subtrees(required)}, which the init model's other weights "
            "were trained with; use the init model's config.model and config.options"
        )


def _find_subtrees(
    selected: Collection[WeightPath], all_paths: Collection[WeightPath]
) -> set[WeightPath]:
    """Returns the maximal subtrees of only `selected` weights, as paths without the collection."""

    def list_prefixes(path: WeightPath) -> list[WeightPath]:
        return [path[1:end] for end in range(2, len(path) + 1)]

    mixed = {prefix for path in all_paths if path not in selected for prefix in list_prefixes(path)}
    return {
        next((prefix for prefix in list_prefixes(path) if prefix not in mixed), path[1:])
        for path in selected
    }


def _format_subtrees(paths: Collection[WeightPath]) -> str:
    """Joins paths that differ only in a list index: `decoder/layers_{0,1}/cross_attention`."""
    indices_by_pattern: dict[str, list[str]] = {}
    for name in sorted("/".join(path) for path in paths):
        match = re.search(r"(?<=_)\d+\b", name)
        pattern = f"{name[: match.start()]}*{name[match.end() :]}" if match else name
        indices_by_pattern.setdefault(pattern, []).append(match[0] if match else "")
    names = [
        pattern.replace("*", indices[0] if len(indices) == 1 else "{" + ",".join(indices) + "}")
        for pattern, indices in indices_by_pattern.items()
    ]
    return ", ".join(names) or "nothing"
