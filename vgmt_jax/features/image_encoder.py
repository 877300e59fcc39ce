"""Computes grid features with a vision backbone of Transformers.

`vgmt export` copies this file next to a model, so it imports nothing from vgmt_jax.
"""

import functools
import json
import math
from collections.abc import Sequence

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

_DEFAULT_GRID = 7
_MAX_ASPECT_RATIO = 100  # resizing the shorter side of a thinner image could exhaust memory
_MIN_RAMP_SIDE = 64
_CROP_RESOLUTION = 512  # crop boxes are multiples of its inverse, which 16 bits hold exactly
# The processor's attributes that determine its output, by the attribute that enables them.
_PREPROCESSING_STEPS = {
    "do_resize": ("size", "resample", "crop_pct"),
    "do_center_crop": ("crop_size",),
    "do_rescale": ("rescale_factor",),
    "do_normalize": ("image_mean", "image_std"),
}


class ImageEncoder:
    """A backbone with its own preprocessing, whose last hidden state is averaged over grid cells.

    Attributes:
        model: The backbone, without a text tower or a pooling head.
        grid: The number of cells per side.
        width: The length of a cell's feature vector.
    """

    def __init__(self, name: str, grid: int = 0) -> None:
        """Loads safetensors weights, and runs no code from the checkpoint.

        Args:
            name: A Hugging Face model name or a directory.
            grid: The number of cells per side; 0 for 7, or the backbone's own if that is smaller.

        Raises:
            ValueError: If the model's output is not a grid of at least `grid` patches per side.
        """
        self.model = _load_backbone(name)
        # Pillow resizes on the calling thread, and is what these models were trained with.
        self._processor = transformers.AutoImageProcessor.from_pretrained(
            name, backend="pil", trust_remote_code=False
        )
        self._black, self._white = (
            self.preprocess(Image.new("RGB", (256, 192), color)) for color in ("black", "white")
        )
        input_side = len(self._black)
        if self._black.shape != (input_side, input_side, 3):
            raise ValueError("its image processor does not give square RGB images")
        _, patches_per_side, _, self.width = self._compute_patches(self._black[None]).shape
        self.grid = grid or min(_DEFAULT_GRID, patches_per_side)
        if self.grid > patches_per_side:
            raise ValueError(f"grid={grid} exceeds its {patches_per_side} patches per side")
        self._pooling_weights = _make_pooling_weights(self.grid, patches_per_side)
        # A patch embedding ignores the pixels after the last complete patch.
        self._covered_fraction = 1 - input_side % self._get_patch_size() / input_side
        self._cached_crop = functools.lru_cache(maxsize=4096)(self._measure_crop)

    def encode_files(self, paths: Sequence[str]) -> dict[str, torch.Tensor]:
        """Returns the `features`, `boxes` and `region_mask` inputs of an exported model."""
        images = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths]
        features = self.compute_features(np.stack([self.preprocess(image) for image in images]))
        boxes = np.stack([self.compute_boxes(image.size) for image in images])
        return {
            "features": torch.from_numpy(features),
            "boxes": torch.from_numpy(boxes).float(),
            "region_mask": torch.ones(features.shape[:2]),
        }

    def preprocess(self, image: Image.Image) -> np.ndarray:
        """Applies the model's image processor to an RGB image. Returns [side, side, 3]."""
        if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            raise ValueError(
                f"{image.width}x{image.height} pixels exceed the aspect ratio {_MAX_ASPECT_RATIO}"
            )
        pixels = self._processor(image, return_tensors="np")["pixel_values"][0]
        return np.moveaxis(np.asarray(pixels, np.float32), 0, -1)

    def compute_features(self, pixels: np.ndarray) -> np.ndarray:
        """Maps stacked results of `preprocess` to [images, grid * grid, width], row by row."""
        patches = self._compute_patches(pixels)
        weights = self._pooling_weights.to(patches.device)
        cells = torch.einsum("bhwc,yh,xw->byxc", patches, weights, weights)
        return cells.flatten(1, 2).cpu().numpy()

    def compute_boxes(self, size: tuple[int, int]) -> np.ndarray:
        """Returns the cells of an image of `size` (width, height), which a crop may not cover.

        Returns:
            [grid * grid, 4], as ymin, xmin, ymax, xmax in [0, 1] of the entire image.
        """
        start, stop = self._cached_crop(size)
        cell_size = (stop - start) * self._covered_fraction / self.grid
        corners = np.indices((self.grid, self.grid)).reshape(2, -1).T
        return np.hstack([start + corners * cell_size, start + (corners + 1) * cell_size]).clip(
            0, 1
        )

    def describe_preprocessing(self) -> list[str]:
        """Returns `name=value` for each setting of the image processor that has an effect."""
        settings = json.loads(self._processor.to_json_string())
        return [
            f"{name}={json.dumps(settings[name], sort_keys=True)}"
            for step, names in _PREPROCESSING_STEPS.items()
            for name in names
            if settings.get(step) and settings.get(name) is not None
        ]

    @torch.inference_mode()
    def _compute_patches(self, pixels: np.ndarray) -> torch.Tensor:
        """Returns the last hidden state without any class token, [images, y, x, width]."""
        inputs = torch.from_numpy(pixels).to(self.model.device).permute(0, 3, 1, 2)
        states = self.model(pixel_values=inputs).last_hidden_state
        if states.ndim == 4 and states.shape[2] == states.shape[3]:
            return states.permute(0, 2, 3, 1)
        token_count = states.shape[1]
        side = math.isqrt(token_count)
        has_prefix_tokens = side == pixels.shape[1] // self._get_patch_size()
        if states.ndim != 3 or not (has_prefix_tokens or side**2 == token_count):
            raise ValueError(f"its output of shape {list(states.shape[1:])} is not a patch grid")
        return states[:, -(side**2) :].unflatten(1, (side, side))

    def _get_patch_size(self) -> int:
        patch_size = getattr(self.model.config, "patch_size", 1)
        return patch_size if isinstance(patch_size, int) else 1

    def _measure_crop(self, size: tuple[int, int]) -> np.ndarray:
        """Returns [[ymin, xmin], [ymax, xmax]] of the part of an image that preprocessing keeps.

        Each processor class has its own cropping rules, so this preprocesses an image whose colors
        are its coordinates, and fits a line to the result.
        """
        scale = math.ceil(_MIN_RAMP_SIDE / min(size))
        width, height = size[0] * scale, size[1] * scale
        ramps = np.empty((height, width, 3), np.uint8)
        ramps[..., 0] = ramps[..., 2] = (_make_centers(width) * 255).round()  # for BGR models too
        ramps[..., 1] = (_make_centers(height) * 255).round()[:, None]
        pixels = self.preprocess(Image.fromarray(ramps))
        side = len(pixels)
        black, white = self._black[side // 2, side // 2], self._white[side // 2, side // 2]
        coordinates = np.stack([pixels[:, side // 2], pixels[side // 2]])
        coordinates = (coordinates - black) / (white - black)
        y_and_x = np.stack([coordinates[0, :, 1], coordinates[1, :, 0]], axis=1)
        extent, start = np.polyfit(_make_centers(side), y_and_x, 1)
        return (np.stack([start, start + extent]) * _CROP_RESOLUTION).round() / _CROP_RESOLUTION


def _load_backbone(name: str) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    if hasattr(config, "num_queries"):
        raise ValueError("it is an object detector, whose regions are not a grid")
    if hasattr(config, "vision_use_head"):
        config.vision_use_head = False
    model, loading_info = transformers.AutoModel.from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if model.main_input_name != "pixel_values":
        raise ValueError(f"its input is {model.main_input_name}, not pixel_values")
    if hasattr(model, "pooler") and list(model.pooler.parameters()):
        model.pooler = None  # a classifier's checkpoint has no weights for it
    if missing := sorted(dict(model.named_parameters()).keys() & set(loading_info["missing_keys"])):
        raise ValueError(f"it has no weights for {len(missing)} parameters, such as {missing[0]}")
    return model.eval().to(torch.accelerator.current_accelerator(True) or "cpu")


def _make_centers(count: int) -> np.ndarray:
    """Returns the centers of `count` equal intervals of [0, 1]."""
    return (np.arange(count) + 0.5) / count


def _make_pooling_weights(grid: int, patch_count: int) -> torch.Tensor:
    """Returns [grid, patch_count]: the fraction of each cell that each patch covers on one axis."""
    return torch.eye(patch_count).repeat_interleave(grid, 0).unflatten(0, (grid, -1)).mean(1)
