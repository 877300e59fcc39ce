"""The settings that determine a model's structure and the shapes of its weights."""

import json
from typing import Any, Literal

import msgspec

from vgmt_jax.data.feature_store import FeatureSpec
from vgmt_jax.settings import Positive, Settings, Weight

IMAGE_LANGUAGE = "img"  # regions take this language's embedding
type Options = dict[str, Any]  # an architecture's own settings, as JSON values


class TransformerSettings(Settings, frozen=True):
    """The sizes and the layer design of the encoder and the decoder: `config.model`."""

    width: Positive = 128
    feed_forward: Positive = 256
    heads: Positive = 4
    layers: Positive = 4  # in the encoder, and again in the decoder
    norm: Literal["pre", "post"] = "pre"
    norm_epsilon: Weight = 1e-5
    activation: Literal["gelu", "relu"] = "gelu"
    max_positions: Positive = 512
    share_embeddings: bool = True  # between encoder and decoder; the output layer is always tied

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"width={self.width} does not divide into heads={self.heads}")


class ModelSpec(Settings, frozen=True):
    """All that `build_model` needs. It is stored in `model.json`."""

    architecture: str  # the name given to `register_architecture`
    transformer: TransformerSettings
    vocabulary_size: Positive
    languages: tuple[str, ...]  # sorted, with IMAGE_LANGUAGE among them
    features: FeatureSpec | None = None
    options: Options = {}

    def __post_init__(self) -> None:
        # Tuples become lists and records become dicts, so that a spec equals its stored copy.
        options = json.loads(json.dumps(msgspec.to_builtins(self.options)))
        msgspec.structs.force_setattr(self, "options", options)

    def __hash__(self) -> int:
        """Hashes `options` too, since a model is a static argument of jitted functions."""
        return hash(msgspec.json.encode(self, order="sorted"))
