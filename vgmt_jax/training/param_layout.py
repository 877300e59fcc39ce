"""Merges hundreds of parameters into a few arrays, on which the optimizers run.

A step then needs a few optimizer kernels instead of several for each parameter, and the host passes
it a few buffers. Models and checkpoints only see the split parameters.
"""

import collections
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

from vgmt_jax.models.base import Variables

type _Path = tuple[str, ...]
type _FlatTree = dict[_Path, Any]

KERNEL_STACK = "kernel_stack"  # the key of a [num_kernels, fan_in, fan_out] array
_MAX_FLATTENED_SIZE = 2**16  # copying a larger embedding costs more than its own kernel launches


class ParamLayout:
    """Stacks kernels of one shape, and concatenates small parameters into one vector.

    A merged tree keeps the dictionaries of the split one, so labels by submodule still apply. A
    merged array is at its first member's path, and the other members are None.

    Args:
        params: The parameters, or their shapes. With none, `merge` and `split` change nothing.
        partitions: A label for each top-level submodule. Only equal labels are merged.
    """

    def __init__(self, params: Variables, partitions: Mapping[str, Hashable]) -> None:
        flat_params = traverse_util.flatten_dict(params)
        self._shapes = {path: flat_params[path].shape for path in sorted(flat_params)}
        members: dict[Hashable, list[_Path]] = collections.defaultdict(list)
        for path, shape in self._shapes.items():
            partition = partitions.get(path[0]), flat_params[path].dtype
            if path[-1] == "kernel":
                members[partition, get_matrix_shape(shape)].append(path)
            elif math.prod(shape) <= _MAX_FLATTENED_SIZE:
                members[partition].append(path)
        self._groups = list(members.values())

    def merge[T](self, tree: T) -> T:
        """Merges each subtree that has the parameters' structure, such as Adam's moments."""
        return self._map_groups(self._merge_group, tree)

    def split[T](self, tree: T) -> T:
        """Inverts `merge`. NumPy arrays are split into views."""
        return self._map_groups(self._split_group, tree)

    def _map_groups[T](self, convert: Callable[[_FlatTree, list[_Path]], _FlatTree], tree: T) -> T:
        def convert_node(node: Any) -> Any:
            if not self._is_param_tree(node):
                return node
            flat = _flatten(node)
            for paths in self._groups:
                if paths[0] in flat:
                    flat |= convert(flat, [path for path in paths if path in flat])
            return traverse_util.unflatten_dict(flat)

        return jax.tree.map(convert_node, tree, is_leaf=self._is_param_tree)

    def _is_param_tree(self, node: Any) -> bool:
        # `optax.partition` also has a dictionary by submodule name, whose values are states.
        return isinstance(node, dict) and any(
            path in self._shapes and not isinstance(value, optax.MaskedState)
            for path, value in _flatten(node).items()
        )

    def _merge_group(self, flat: _FlatTree, paths: list[_Path]) -> _FlatTree:
        first, is_kernel = flat[paths[0]], paths[0][-1] == "kernel"
        xp = np if isinstance(first, np.ndarray) else jnp
        if isinstance(first, optax.MaskedNode):
            merged = first
        elif is_kernel:
            merged = xp.stack([flat[path].reshape(get_matrix_shape(first.shape)) for path in paths])
        else:
            merged = xp.concatenate([flat[path].ravel() for path in paths])
        return dict.fromkeys(paths) | {paths[0]: {KERNEL_STACK: merged} if is_kernel else merged}

    def _split_group(self, flat: _FlatTree, paths: list[_Path]) -> _FlatTree:
        merged = flat[paths[0]]
        if isinstance(merged, dict):
            merged = merged[KERNEL_STACK]
        if isinstance(merged, optax.MaskedNode):
            return dict.fromkeys(paths, merged)
        shapes = [self._shapes[path] for path in paths]
        xp = np if isinstance(merged, np.ndarray) else jnp
        if merged.ndim == 1:
            parts = xp.split(
                merged, np.cumsum([math.prod(shape) for shape in shapes[:-1]], dtype=int)
            )
        else:
            parts = xp.unstack(merged)
        return {
            path: part.reshape(shape)
            for path, part, shape in zip(paths, parts, shapes, strict=True)
        }


def get_matrix_shape(kernel_shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns (fan_in, fan_out) of a dense or convolution kernel."""
    return math.prod(kernel_shape[:-1]), kernel_shape[-1]


def _flatten(tree: Variables) -> _FlatTree:
    return traverse_util.flatten_dict(tree, is_leaf=lambda _, node: KERNEL_STACK in node)
