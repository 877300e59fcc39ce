"""The base class of feature extractors."""

import abc
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from PIL import Image

from vgmt_jax.data.feature_store import Picture
from vgmt_jax.features.images import resize_image


@dataclasses.dataclass(frozen=True)
class ExtractorSettings:
    """The flags of `vgmt extract` that configure an extractor.

    A store and a model record them, so that `Translator` can construct the same extractor again.

    Attributes:
        model: `--model`, or else the extractor's `default_model`.
        regions: `--regions`, the square of `--grid`, or 0 for the extractor's default.
            `Translator` passes the number of regions that its model was trained with.
        max_side: `--max_side`, the maximum height and width in pixels.
    """

    model: str = ""
    regions: int = 0
    max_side: int = 800


class Extractor(abc.ABC):
    """Computes region features from pixels.

    A subclass sets `width`, implements `extract`, and is registered with `register_extractor`.
    It may set the attributes on the class, or in `__init__` after calling `super().__init__`.

    Attributes:
        default_model: The default of `--model`; empty if the extractor loads no model.
        standalone_source: A Python file that `vgmt export` copies next to a model, for its model
            card. It defines `ImageEncoder` as `vgmt_jax.features.image_encoder` does.
        settings: The flags that the extractor was constructed with.
        width: The length of a region's feature vector.
        regions: The maximum number of regions per image; 1 for a pooled vector.
        has_boxes: Whether `extract` returns boxes.
        labels: The class names, if `extract` returns labels.
        checksum: A digest of the weights. A store rejects additions with another checksum.
        recipe: `name=value` for anything else that determines the features. A store and a model
            record it, and a model rejects a store or an extractor with another.
        batch_pixels: The maximum total height times width of a batch of several images.
    """

    default_model: ClassVar[str] = ""
    standalone_source: ClassVar[Path | None] = None

    width: int
    regions: int = 1
    has_boxes: bool = False
    labels: tuple[str, ...] = ()
    checksum: str = ""
    recipe: tuple[str, ...] = ()
    batch_pixels: int = 2**19

    def __init__(self, settings: ExtractorSettings) -> None:
        self.settings = settings

    def preprocess(self, image: Image.Image) -> np.ndarray:
        """Converts one image to the array that `extract` takes. It runs on several threads.

        Args:
            image: An upright RGB image. A large JPEG is already downscaled, but neither side to
                less than `settings.max_side`.

        Returns:
            [height, width, channels]. By default uint8, downscaled to fit `settings.max_side`,
            with both sides rounded to a multiple of 32.

        Raises:
            UserError: If this image cannot be processed. The other images are still extracted.
        """
        return resize_image(image, self.settings.max_side)

    def compute_boxes(self, size: tuple[int, int]) -> np.ndarray | None:
        """Returns the boxes, if they depend only on the image's size, as after a center crop.

        Args:
            size: The width and height of the image that `preprocess` takes.

        Returns:
            [regions, 4], which replace the boxes of `extract`, or None to keep those.
        """
        return None

    @abc.abstractmethod
    def extract(self, pixels: np.ndarray) -> np.ndarray | Sequence[np.ndarray | Picture]:
        """Computes the features of a batch of images that have the same shape.

        Args:
            pixels: The stacked results of `preprocess`, [images, height, width, channels].

        Returns:
            One item per image, in a sequence or stacked: features of shape [width] or
            [regions, width]; a grid [side, side, width], whose cells are its boxes if `has_boxes`
            is set; or a `Picture`, whose name is ignored, with boxes, labels and scores.

        Raises:
            UserError: If these images cannot be processed. The other images are still extracted.
        """
