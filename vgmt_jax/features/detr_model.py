"""Runs a pretrained object detector of the DETR family in PyTorch."""

import numpy as np
import torch
import transformers

from vgmt_jax.data.feature_writer import fits_float16
from vgmt_jax.errors import UserError, format_list
from vgmt_jax.features.torch_inference import (
    compute_checksum,
    fold_batch_norms,
    report_load_error,
    summarize_error,
)
from vgmt_jax.progress import quiet_transformers


class DetrModel:
    """A detector with object queries, loaded from transformers.

    Attributes:
        width: The size of a query's hidden state.
        labels: The class names.
        checksum: A digest of the weights.
        device: The device that the model runs on.
    """

    @quiet_transformers()
    def __init__(self, name: str, regions: int) -> None:
        """Loads the model.

        Args:
            name: A Hugging Face model name or a directory.
            regions: The number of queries to keep per image.
        """
        processor, model = _load_pretrained(name)
        config = model.config
        if not hasattr(config, "num_queries"):
            raise UserError(f"{name}: not a detector with object queries, as DETR's family has")
        if regions > config.num_queries:
            raise UserError(f"{name}: finds at most {config.num_queries} regions, not {regions}")
        self._name, self._regions = name, regions
        self.labels = tuple(config.id2label[label] for label in range(config.num_labels))
        self.width = config.d_model if hasattr(config, "d_model") else config.hidden_size
        self.checksum = compute_checksum(model)
        self.device = torch.accelerator.current_accelerator(True) or torch.device("cpu")
        fold_batch_norms(model)
        self._module = model.eval().to(self.device, memory_format=torch.channels_last)
        mean, std = 0, 1
        if processor.do_normalize:
            mean, std = processor.image_mean, processor.image_std
        self._mean = 255 * torch.tensor(mean, device=self.device)
        self._std = 255 * torch.tensor(std, device=self.device)

    def detect_regions(self, pixels: np.ndarray) -> list[np.ndarray]:
        """Returns the queries with the highest scores, in descending order.

        Args:
            pixels: uint8 [images, height, width, 3].

        Returns:
            Features, boxes, labels and scores, each [images, regions, ...].

        Raises:
            UserError: If the model fails on these images, as RT-DETR does on very small ones.
        """
        try:
            arrays = self._run_model(pixels)
        except torch.OutOfMemoryError, torch.AcceleratorError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            _, height, width, _ = pixels.shape
            raise UserError(
                f"{self._name} fails on {width}x{height} pixels: {summarize_error(error)}"
            ) from None
        if not all(map(fits_float16, arrays)):
            raise UserError(f"{self._name} gives values that are not finite in 16 bits")
        return arrays

    @torch.inference_mode()
    def _run_model(self, pixels: np.ndarray) -> list[np.ndarray]:
        normalized = (torch.from_numpy(pixels).to(self.device) - self._mean) / self._std
        output = self._module(pixel_values=normalized.permute(0, 3, 1, 2))
        scores, labels = self._compute_class_probabilities(output.logits).max(dim=-1)
        scores, query_indices = scores.topk(self._regions)
        batch_indices = torch.arange(len(pixels), device=self.device)[:, None]
        fields = (
            output.last_hidden_state[batch_indices, query_indices],
            _convert_boxes_to_corners(output.pred_boxes[batch_indices, query_indices]),
            labels[batch_indices, query_indices],
            scores,
        )
        return [field.cpu().numpy() for field in fields]

    def _compute_class_probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """DETR's last class means "no object"; its successors apply a sigmoid to each class."""
        if logits.shape[-1] > len(self.labels):
            return logits.softmax(dim=-1)[..., :-1]
        return logits.sigmoid()


def _load_pretrained(
    name: str,
) -> tuple[transformers.BaseImageProcessor, transformers.PreTrainedModel]:
    with report_load_error(name, "an object detector"):
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        model, loading_info = transformers.AutoModelForObjectDetection.from_pretrained(
            name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
    parameter_names = dict(model.named_parameters()).keys()
    if missing := sorted(parameter_names & set(loading_info["missing_keys"])):
        raise UserError(f"{name}: has no weights for {format_list(missing)}")
    return processor, model


def _convert_boxes_to_corners(boxes: torch.Tensor) -> torch.Tensor:
    """Converts (center x, center y, width, height) to (ymin, xmin, ymax, xmax)."""
    center, size = boxes[..., :2].flip(-1), boxes[..., 2:].flip(-1)
    return torch.cat([center - size / 2, center + size / 2], dim=-1).clamp(0, 1)
