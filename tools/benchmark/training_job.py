"""The records that are sent to each benchmark process. They need neither JAX nor PyTorch."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

type BaselineBatch = dict[str, Any]  # a nested dict of arrays, so that PyTorch can map over it


class WorkloadSpec(NamedTuple):
    """Selects one stage of a shipped config."""

    config: str
    stage: str
    precision: str
    data: Path
    scratch: Path
    overrides: dict[str, Any] | None = None  # config values by dotted key


class BaselineConfig(NamedTuple):
    """The hyperparameters of the baseline's Transformer that its weights do not determine."""

    layer_count: int
    head_count: int
    pre_norm: bool
    norm_epsilon: float
    hidden_dropout: float
    attention_dropout: float
    region_dropout: float


class OptimizerGroup(NamedTuple):
    """Top-level submodules, and the hyperparameters of their optimizer."""

    submodules: tuple[str, ...]
    learning_rate: float
    muon_learning_rate: float  # for kernels; 0 leaves them to Adam
    betas: tuple[float, float]
    weight_decay: float
    clip_norm: float  # 0 disables clipping


class BaselineJob(NamedTuple):
    """All that the PyTorch baseline needs to run the same training steps."""

    architecture: str
    precision: str
    config: BaselineConfig
    label_smoothing: float
    loss_weights: dict[str, float]
    weights: dict[str, np.ndarray]  # by Flax path, with kernels in PyTorch's axis order
    updates: list[list[OptimizerGroup]]  # a step applies each update in order
    batches: list[BaselineBatch]  # in order of increasing sentence length
    steps_per_epoch: int


class StepResult(NamedTuple):
    """The values of one step without dropout, on which both implementations must agree."""

    losses: dict[str, float]
    gradient_norm: float  # of the last update
