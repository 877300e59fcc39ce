"""Checks that a store's features were made in the same way as those a model was trained on."""

import itertools
import operator
from pathlib import Path
from typing import TYPE_CHECKING

from vgmt_jax.errors import UserError

if TYPE_CHECKING:
    from vgmt_jax.data.feature_store import FeatureSpec


def check_same_extractor(store_spec: FeatureSpec, model_spec: FeatureSpec, directory: Path) -> None:
    """Raises `UserError` if a store has another extractor, recipe, width or image size."""
    get_identity = operator.attrgetter("extractor", "detector", "width", "has_boxes", "recipe")
    # An imported checkpoint records neither an image size nor label names.
    max_side_is_unknown = model_spec.has_unnamed_labels and not model_spec.max_side
    has_same_max_side = max_side_is_unknown or store_spec.max_side == model_spec.max_side
    if get_identity(store_spec) != get_identity(model_spec) or not has_same_max_side:
        raise UserError(
            f"{directory}: contains features of {store_spec}, but the model takes {model_spec}"
            f"{describe_recipe_difference(store_spec, model_spec)}"
        )


def describe_recipe_difference(actual: FeatureSpec, expected: FeatureSpec) -> str:
    """Returns the end of an error message if two specs of one network differ in `recipe`."""
    if actual.recipe == expected.recipe or actual.detector != expected.detector:
        return ""
    unexpected = ", ".join(item for item in actual.recipe if item not in expected.recipe)
    missing = ", ".join(item for item in expected.recipe if item not in actual.recipe)
    return f"; the recipe has {unexpected or 'nothing'} instead of {missing or 'nothing'}"


def check_same_labels(store_spec: FeatureSpec, model_spec: FeatureSpec, directory: Path) -> None:
    """Raises `UserError` if a label index of the store in `directory` denotes another class.

    If either spec has only class indices, just the numbers of labels can be compared.
    """
    store_labels, model_labels = store_spec.labels, model_spec.labels
    if model_spec.has_unnamed_labels and len(store_labels) <= len(model_labels):
        return
    if store_spec.has_unnamed_labels and len(store_labels) == len(model_labels):
        return
    for index, (stored, expected) in enumerate(itertools.zip_longest(store_labels, model_labels)):
        if stored != expected:
            raise UserError(
                f"{directory}: has another label set than the model: label {index} is "
                f"{stored!r} (of {len(store_labels)} labels) in the store, "
                f"but {expected!r} (of {len(model_labels)}) in the model"
            )
