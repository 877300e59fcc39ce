"""Feature extractors: one registered subclass of `Extractor` per module.

The registry imports every module of this package, so none may import PyTorch at module level.
"""

from vgmt_jax.features.extractors.base import Extractor, ExtractorSettings

__all__ = ["Extractor", "ExtractorSettings"]
