"""Constructs a registered extractor, from flags or from the feature spec of a model."""

import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

from vgmt_jax.data.feature_compatibility import describe_recipe_difference
from vgmt_jax.data.feature_store import FeatureSpec
from vgmt_jax.errors import UserError, require_extra
from vgmt_jax.features.extractors import Extractor, ExtractorSettings
from vgmt_jax.registry import EXTRACTORS

DEFAULT_EXTRACTOR = "detr"
GRID_EXTRACTOR = "backbone"


class LoadedExtractor(NamedTuple):
    """An extractor, and the spec of the features that it computes."""

    extractor: Extractor
    spec: FeatureSpec


def load_extractor(name: str, settings: ExtractorSettings) -> LoadedExtractor:
    """Constructs an extractor from the flags of `vgmt extract`.

    Args:
        name: A registered name. If it is empty, `settings.model` may be a registered name;
            otherwise the extractor is the shipped one that runs `settings.model`.
        settings: The other flags.
    """
    is_checkpoint = Path(settings.model, "config.json").is_file()
    if not name and settings.model in EXTRACTORS.list_names() and not is_checkpoint:
        name, settings = settings.model, dataclasses.replace(settings, model="")
    name = name or _select_extractor(settings.model)
    return _construct_extractor(name, EXTRACTORS.get(name), settings)


def load_extractor_for_spec(spec: FeatureSpec) -> LoadedExtractor:
    """Returns the extractor that computed features with `spec`. The last one stays in memory.

    Raises:
        UserError: If its plugin is not imported, or it now computes other features.
    """
    name = spec.extractor or DEFAULT_EXTRACTOR
    extractor_type = EXTRACTORS.get(name, plugin=spec.plugin)
    has_no_model = spec.extractor == spec.detector
    model = "" if has_no_model else spec.detector
    settings = ExtractorSettings(model, spec.regions, spec.max_side)
    loaded = _construct_cached_extractor(name, extractor_type, settings)
    if loaded.spec != spec:
        raise UserError(
            f"extractor {name!r} computes features of {loaded.spec} with "
            f"{len(loaded.spec.labels)} labels, but the model takes {spec} with {len(spec.labels)}"
            f"{describe_recipe_difference(loaded.spec, spec)}"
        )
    return loaded


def _select_extractor(model: str) -> str:
    if not model:
        return DEFAULT_EXTRACTOR
    with require_extra("torch"):
        from vgmt_jax.features.torch_inference import is_object_detector

    return DEFAULT_EXTRACTOR if is_object_detector(model) else GRID_EXTRACTOR


def _construct_extractor(
    name: str, extractor_type: type, settings: ExtractorSettings
) -> LoadedExtractor:
    if not issubclass(extractor_type, Extractor) or extractor_type.__abstractmethods__:
        raise UserError(f"extractor {name!r} must subclass Extractor and implement extract")
    settings = dataclasses.replace(settings, model=settings.model or extractor_type.default_model)
    extractor = extractor_type(settings)
    if not hasattr(extractor, "width"):
        raise UserError(f"extractor {name!r} must set width, the length of a feature vector")
    if settings.regions not in (0, extractor.regions):
        raise UserError(
            f"extractor {name!r} computes {extractor.regions} regions per image, "
            f"not regions={settings.regions}"
        )
    spec = FeatureSpec(
        detector=settings.model or name,
        width=int(extractor.width),
        regions=int(extractor.regions),
        has_boxes=extractor.has_boxes,
        labels=tuple(extractor.labels),
        max_side=settings.max_side,
        # Empty for the default, so that its spec equals that of a format version 1 store.
        extractor="" if name == DEFAULT_EXTRACTOR else name,
        recipe=tuple(extractor.recipe),
        plugin=EXTRACTORS.get_plugin(name),
    )
    return LoadedExtractor(extractor, spec)


_construct_cached_extractor = functools.lru_cache(maxsize=1)(_construct_extractor)
