"""Loads, identifies and speeds up the pretrained PyTorch models of the shipped extractors."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import transformers
from torch.nn.utils.fusion import fuse_conv_bn_weights

from vgmt_jax.errors import UserError
from vgmt_jax.progress import quiet_transformers

# The attribute names of a convolution and the batch norm after it, in timm and in transformers.
_CONV_NORM_NAMES = {
    ("0", "1"),
    ("convolution", "normalization"),
    ("conv1", "bn1"),
    ("conv2", "bn2"),
    ("conv3", "bn3"),
}
_FROZEN_NORM_EPSILON = 1e-5


class BatchWorkers:
    """Splits a batch among single-threaded workers on a CPU, which then never wait for each other.

    Attributes:
        count: The number of workers: PyTorch's thread count on a CPU, and 1 on an accelerator.
    """

    def __init__(self, device: torch.device) -> None:
        self.count = torch.get_num_threads() if device.type == "cpu" else 1

    def map_batch(
        self, function: Callable[[np.ndarray], np.ndarray], batch: np.ndarray
    ) -> np.ndarray:
        """Returns `function(batch)`, for a function that treats each example independently."""
        if self.count == 1 or len(batch) < self.count:
            return function(batch)

        def run_chunk(chunk: np.ndarray) -> np.ndarray:
            torch.get_num_threads()  # initializes this thread, which would undo the next call
            torch.set_num_threads(1)
            return function(chunk)

        thread_count = torch.get_num_threads()
        try:
            with ThreadPoolExecutor(self.count) as pool:
                return np.concatenate(list(pool.map(run_chunk, np.array_split(batch, self.count))))
        finally:
            torch.set_num_threads(thread_count)  # the workers also changed new threads' default


@contextlib.contextmanager
def report_load_error(name: str, model_kind: str) -> Iterator[None]:
    """Converts any failure to load the model `name` to a one-line `UserError`."""
    try:
        yield
    except Exception as error:  # each weight format and backbone library has its own types
        cause = summarize_error(error)
        raise UserError(f"{name}: cannot be loaded as {model_kind}: {cause}") from None


def summarize_error(error: Exception) -> str:
    """Returns the first line of an exception's message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@quiet_transformers()
def is_object_detector(name: str) -> bool:
    """Returns whether Transformers has an object detection class for the model `name`."""
    with report_load_error(name, "an object detector or a vision backbone"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    return type(config) in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING


def compute_checksum(model: torch.nn.Module) -> str:
    """Sums the parameters' bit patterns, which renaming, fusing or transposing them preserves."""
    sums = (parameter.detach().view(torch.int32).sum() for parameter in model.parameters())
    return str(sum(map(int, sums)))


@torch.no_grad()
def fold_batch_norms(model: torch.nn.Module) -> None:
    """Folds each batch norm of a ResNet, a scale and a shift, into its convolution."""
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in itertools.pairwise(children):
            if (conv_name, norm_name) in _CONV_NORM_NAMES and _is_foldable(conv, norm):
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight,
                    conv.bias,
                    norm.running_mean,
                    norm.running_var,
                    getattr(norm, "eps", _FROZEN_NORM_EPSILON),
                    norm.weight,
                    norm.bias,
                )
                setattr(parent, norm_name, torch.nn.Identity())


def _is_foldable(conv: torch.nn.Module, norm: torch.nn.Module) -> bool:
    is_batch_norm = type(norm) is torch.nn.BatchNorm2d or "FrozenBatchNorm" in type(norm).__name__
    return type(conv) is torch.nn.Conv2d and is_batch_norm
