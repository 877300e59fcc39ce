"""Grid features from a vision backbone of Transformers, such as ViT, DINOv2, SigLIP or ResNet."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from vgmt_jax.data.feature_writer import fits_float16
from vgmt_jax.errors import UserError, require_extra
from vgmt_jax.features.extractors.base import Extractor, ExtractorSettings
from vgmt_jax.progress import quiet_transformers
from vgmt_jax.registry import register_extractor

_CPU_BATCH_PIXELS_PER_THREAD = 4 * 224**2
_ACCELERATOR_BATCH_PIXELS = 128 * 224**2


@register_extractor("backbone")
class BackboneExtractor(Extractor):
    """Each cell of a square grid is a region, with the mean of its patches' last hidden states."""

    default_model = "google/siglip-base-patch16-224"
    standalone_source = Path(__file__).parents[1] / "image_encoder.py"
    has_boxes = True

    def __init__(self, settings: ExtractorSettings) -> None:
        super().__init__(settings)
        with require_extra("torch"):
            from vgmt_jax.features import torch_inference
            from vgmt_jax.features.image_encoder import ImageEncoder

        grid = math.isqrt(settings.regions)
        if grid**2 != settings.regions:
            raise UserError(
                f"{settings.model}: regions={settings.regions} is not a square number; "
                "give --grid, the number of cells per side"
            )
        with (
            torch_inference.report_load_error(settings.model, "a vision backbone"),
            quiet_transformers(),
        ):
            self._encoder = ImageEncoder(settings.model, grid)
        model = self._encoder.model
        self.width, self.regions = self._encoder.width, self._encoder.grid**2
        self.checksum = torch_inference.compute_checksum(model)
        self.recipe = (
            f"grid={self._encoder.grid}",
            f"weights={self.checksum}",
            *self._encoder.describe_preprocessing(),
        )
        torch_inference.fold_batch_norms(model)
        self._workers = torch_inference.BatchWorkers(model.device)
        self.batch_pixels = _ACCELERATOR_BATCH_PIXELS
        if model.device.type == "cpu":
            self.batch_pixels = _CPU_BATCH_PIXELS_PER_THREAD * self._workers.count

    def preprocess(self, image: Image.Image) -> np.ndarray:
        """Applies the model's own image processor."""
        try:
            return self._encoder.preprocess(image)
        except ValueError as error:
            raise UserError(str(error)) from None

    def compute_boxes(self, size: tuple[int, int]) -> np.ndarray:
        """Returns the cells, which cover only the part of the image that preprocessing keeps."""
        return self._encoder.compute_boxes(size)

    def extract(self, pixels: np.ndarray) -> np.ndarray:
        """Returns [images, grid * grid, width]."""
        features = self._workers.map_batch(self._encoder.compute_features, pixels)
        if not fits_float16(features):
            raise UserError(f"{self.settings.model} gives values that are not finite in 16 bits")
        return features
