"""The benchmarked stages, and the data that they train on. Importing it imports no vgmt_jax."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

STAGES = {  # title: (config, stage)
    "vTLM": ("vtlm", "pretrain"),
    "NMT": ("transformer", "translation"),
    "MMT": ("vtlm", "finetune"),
    "ImagiT": ("imagit", "translation"),
}
SIZES = ("small", "paper")
IMAGE_COUNT = 512
_REGION_COUNT = 36


class SizedStage(NamedTuple):
    """One of `STAGES` at one of `SIZES`."""

    title: str
    size: str

    @property
    def config(self) -> str:
        config, _ = STAGES[self.title]
        return f"{config}:paper" if self.size == "paper" else config

    @property
    def name(self) -> str:
        """The stage's key in its config."""
        return STAGES[self.title][1]

    def __str__(self) -> str:
        return f"{self.title}, {self.size}"


def write_random_store(parent: Path, size: str) -> Path:
    """Writes a store once, in the format of the imported vgmt_jax, and returns its directory.

    Its features are shaped like those of `vgmt extract` or, at paper size, of the VTLM thesis.
    """
    from vgmt_jax.data.feature_store import FeatureSpec, Picture, write_store

    width, label_count = (1536, 601) if size == "paper" else (256, 91)
    directory, rng = parent / f"features-{width}", np.random.default_rng(0)
    if not directory.exists():
        label_names = tuple(map(str, range(label_count)))
        spec = FeatureSpec("generated", width, _REGION_COUNT, labels=label_names)
        with write_store(directory, spec) as writer:
            for index in range(IMAGE_COUNT):
                features = rng.normal(size=(_REGION_COUNT, width))
                boxes = np.sort(rng.random((_REGION_COUNT, 4)))
                labels = rng.integers(label_count, size=_REGION_COUNT)
                writer.add(Picture(f"{index}.jpg", features, boxes, labels))
    return directory
