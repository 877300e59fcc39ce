"""The default extractor: an object detector of the DETR family."""

import numpy as np

from vgmt_jax.data.feature_store import Picture
from vgmt_jax.errors import require_extra
from vgmt_jax.features.extractors.base import Extractor, ExtractorSettings
from vgmt_jax.registry import register_extractor

_DEFAULT_REGIONS = 36
_ACCELERATOR_BATCH_PIXELS = 2**23


@register_extractor("detr")
class DetrExtractor(Extractor):
    """Each object query is a region, with its last hidden state, its box and its best class."""

    default_model = "facebook/detr-resnet-50"
    has_boxes = True

    def __init__(self, settings: ExtractorSettings) -> None:
        super().__init__(settings)
        with require_extra("torch"):
            from vgmt_jax.features.detr_model import DetrModel

        self.regions = settings.regions or _DEFAULT_REGIONS
        self._model = DetrModel(settings.model, self.regions)
        self.width = self._model.width
        self.labels = self._model.labels
        self.checksum = self._model.checksum
        if self._model.device.type != "cpu":
            self.batch_pixels = _ACCELERATOR_BATCH_PIXELS

    def extract(self, pixels: np.ndarray) -> list[Picture]:
        """Returns each image's regions, in order of descending score."""
        arrays = self._model.detect_regions(pixels)
        return [Picture("", *fields) for fields in zip(*arrays, strict=True)]
