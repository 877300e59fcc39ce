"""Converts one image's features, from a caller or an extractor, to a `Picture` of NumPy arrays."""

from typing import Any

import numpy as np

from vgmt_jax.data.feature_store import FeatureSpec, Picture, make_grid_boxes
from vgmt_jax.errors import UserError


def convert_to_regions(value: Any, name: str, spec: FeatureSpec) -> Picture:
    """Converts features to NumPy, and checks their shape against `spec`.

    Args:
        value: A NumPy, JAX or PyTorch array of shape [width], [regions, width] or
            [side, side, width], or a `Picture` of such arrays.
        name: The name of the result, which error messages start with.
        spec: The expected width and maximum number of regions.

    Returns:
        Features [regions, width], with the boxes, labels and scores that `value` has. If `spec`
        has boxes and `value` is a grid without any, the boxes are the grid's cells.
    """
    fields = value[1:] if isinstance(value, Picture) else (value, None, None, None)
    features = _convert_to_numpy(fields[0], name)
    boxes, labels, scores = (
        None if field is None else _convert_to_numpy(field, name) for field in fields[1:]
    )
    _check_shape(features.shape, name, spec)
    if features.ndim == 3 and spec.has_boxes and boxes is None:
        boxes = make_grid_boxes(len(features))
    return Picture(name, features.reshape(-1, spec.width), boxes, labels, scores)


def _convert_to_numpy(value: Any, name: str) -> np.ndarray:
    if hasattr(value, "detach"):  # a PyTorch tensor, which may require gradients or be bfloat16
        value = value.detach().cpu().double()
    try:
        array = np.asarray(value)
    except ValueError:  # a ragged list
        array = np.empty((), object)
    if array.dtype.name == "bfloat16":  # by name, since importing JAX would slow `vgmt extract`
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise UserError(f"{name}: expected an array of real numbers, not {type(value).__name__}")
    return array


def _check_shape(shape: tuple[int, ...], name: str, spec: FeatureSpec) -> None:
    is_grid = len(shape) == 3 and shape[0] == shape[1]
    is_pooled = len(shape) == 1 and spec.regions == 1
    has_valid_axes = (is_pooled or is_grid or len(shape) == 2) and shape[-1] == spec.width
    if has_valid_axes and 1 <= np.prod(shape[:-1]) <= spec.regions:
        return
    expected = f"[1 to {spec.regions} regions, {spec.width}]"
    if spec.regions == 1:
        expected = f"[{spec.width}] or [1, {spec.width}]"
    hint = ""
    if len(shape) == 3 and shape[-1] == 3 != spec.width:
        hint = "; if these are pixels, give a PIL image"
    raise UserError(f"{name}: has features of shape {list(shape)}, but expected {expected}{hint}")
