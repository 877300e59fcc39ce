"""Captures the baseline's whole step, optimizers included, as one CUDA graph for each batch."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch.utils._pytree import tree_leaves

from tools.benchmark.baseline.trainer import Trainer
from tools.benchmark.training_job import BaselineBatch

_WARMUP_STEP_COUNT = 2  # they create the optimizers' state and the libraries' workspaces


def capture_steps(trainer: Trainer, batches: Sequence[BaselineBatch]) -> list[Callable[[], None]]:
    """Returns, for each batch of host tensors, a function that copies it and replays its step."""
    if trainer.device.type != "cuda":
        raise RuntimeError(f"CUDA graphs need a CUDA device, not {trainer.device.type}")
    static_batches = [trainer.move_to_device(batch) for batch in batches]
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()  # a capture cannot use the default stream
    with torch.cuda.stream(stream):
        for static_batch in static_batches * _WARMUP_STEP_COUNT:
            trainer.train_step(static_batch)
    torch.cuda.synchronize()

    steps = []
    for batch, static_batch in zip(batches, static_batches, strict=True):
        graph = torch.cuda.CUDAGraph()
        trainer.clear_gradients()  # so that each graph allocates its own
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
            trainer.train_step(static_batch)
        copies = list(zip(tree_leaves(static_batch), tree_leaves(batch), strict=True))
        steps.append(functools.partial(_replay_graph, graph, copies))
    return steps


def _replay_graph(graph: torch.cuda.CUDAGraph, copies: list[tuple[torch.Tensor, ...]]) -> None:
    for destination, source in copies:
        destination.copy_(source, non_blocking=True)
    graph.replay()
