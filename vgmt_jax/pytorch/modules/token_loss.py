"""The token loss, normalized as `Trainer` expects under gradient accumulation."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

IGNORED_LABEL = -100


def compute_token_loss(
    logits: torch.Tensor, labels: torch.Tensor, num_items_in_batch: torch.Tensor | int | None
) -> torch.Tensor:
    """Sums the cross-entropy, and divides by the label count of all accumulated microbatches.

    Without `num_items_in_batch` it divides by the count in `labels`. With no label, the loss is 0.
    """
    labels = labels.to(logits.device)
    if num_items_in_batch is None:
        num_items_in_batch = (labels != IGNORED_LABEL).sum()
    total = functional.cross_entropy(
        logits.flatten(0, -2).float(), labels.flatten(), ignore_index=IGNORED_LABEL, reduction="sum"
    )
    # Under DataParallel the count is divided among the replicas, so it may be fractional.
    count = torch.as_tensor(num_items_in_batch, device=total.device)
    return total / torch.where(count > 0, count, 1)


def use_token_loss(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Replaces the loss of a stock `forward`, and keeps its signature, which `Trainer` inspects.

    BART, mBART and XLM take `**kwargs`, so `Trainer` passes them `num_items_in_batch` and does not
    divide by the accumulation steps. But they ignore it, and return the microbatch's mean.
    """

    @functools.wraps(forward)
    def wrapper(self: Any, *args: Any, num_items_in_batch: Any = None, **kwargs: Any) -> Any:
        output = forward(self, *args, **kwargs)
        if kwargs.get("labels") is None:
            return output
        loss = compute_token_loss(output[1], kwargs["labels"], num_items_in_batch)
        if isinstance(output, tuple):
            return (loss, *output[1:])
        output.loss = loss
        return output

    return wrapper
