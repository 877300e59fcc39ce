"""The model directory: metadata, vocabulary and weights. Loading one runs no code from it."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Literal, NamedTuple, Self, get_args

import jax
import msgspec
import numpy as np
import safetensors.numpy
from flax import traverse_util

from vgmt_jax import storage
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.splits import MissingImages
from vgmt_jax.errors import UserError, format_list
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.base import Model, Variables
from vgmt_jax.models.noise import DropoutRates
from vgmt_jax.models.spec import ModelSpec
from vgmt_jax.paths import as_path
from vgmt_jax.registry import ARCHITECTURES
from vgmt_jax.settings import Positive, SearchSettings, Settings
from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer
from vgmt_jax.tokenization.tokenizer import Tokenizer
from vgmt_jax.tokenization.vtlm_bpe import VTLMTokenizer
from vgmt_jax.trace_cache import load_or_compute

FORMAT_VERSION = 3  # version 2 has no `recipe` in its feature spec
METADATA_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
SNAPSHOTS = "snapshots"


class _TokenizerFormat(NamedTuple):
    file: str
    tokenizer_type: type[Tokenizer]


TOKENIZERS = {
    "sentencepiece": _TokenizerFormat("vocabulary.model", SentencePieceTokenizer),
    "vtlm": _TokenizerFormat("vocabulary.json", VTLMTokenizer),
}


class ModelMetadata(Settings, frozen=True, kw_only=True):
    """The contents of `model.json`.

    Attributes:
        source: The source language.
        target: The target language.
        search: The default beam search settings.
        model: The architecture and its sizes.
        tokenizer: A key of `TOKENIZERS`.
        dropout: The dropout rates of the stage that trained the model, for exports.
        max_sentences: The number of sentences per input. `Translator` splits longer lines.
        plugin: The value of `--plugin` that provides the architecture; empty for a shipped one.
            `TrainedModel.save` sets it.
    """

    format_version: int = FORMAT_VERSION
    source: str
    target: str
    search: SearchSettings
    model: ModelSpec
    tokenizer: Literal["sentencepiece", "vtlm"] = msgspec.field(
        default="sentencepiece", name="vocabulary"
    )
    # Format version 1 does not have the fields below.
    dropout: DropoutRates | None = None
    max_sentences: Positive = 1
    plugin: str = ""


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """The contents of a model directory."""

    metadata: ModelMetadata
    tokenizer: Tokenizer
    variables: Variables

    @classmethod
    def load(cls, directory: str | Path, snapshot: int = 0) -> Self:
        """Reads a model directory. It never imports the plugin that the directory names.

        Args:
            directory: The directory that contains `model.json`.
            snapshot: The training step of the snapshot to read, or 0 for the best weights.

        Raises:
            UserError: If a file is missing or corrupt, or the architecture is not registered.
        """
        directory = as_path(directory)
        metadata = _read_metadata(directory)
        try:
            ARCHITECTURES.get(metadata.model.architecture, plugin=metadata.plugin)
        except UserError as error:
            raise UserError(f"{directory}: {error}") from None
        file_name, tokenizer_type = TOKENIZERS[metadata.tokenizer]
        tokenizer = tokenizer_type.load(directory / file_name)
        if len(tokenizer) != metadata.model.vocabulary_size:
            raise UserError(f"{directory / file_name}: corrupt, or not this model's vocabulary")
        variables = _read_weights(_find_weights(directory, snapshot), metadata.model)
        return cls(metadata, tokenizer, variables)

    def save(self, directory: str | Path) -> None:
        """Writes a model directory. The metadata is written last, to mark it as complete."""
        directory = as_path(directory)
        plugin = ARCHITECTURES.get_plugin(self.metadata.model.architecture)
        metadata = msgspec.structs.replace(
            self.metadata, format_version=FORMAT_VERSION, plugin=plugin
        )
        directory.mkdir(parents=True, exist_ok=True)
        tokenizer_path = directory / TOKENIZERS[metadata.tokenizer].file
        storage.write_atomically(tokenizer_path, self.tokenizer.serialized)
        _write_weights(directory / WEIGHTS_FILE, self.variables)
        storage.write_json(directory / METADATA_FILE, metadata)

    def save_snapshot(self, directory: Path, step: int) -> None:
        """Adds the weights to a model directory, as the snapshot of training step `step`."""
        (directory / SNAPSHOTS).mkdir(parents=True, exist_ok=True)
        _write_weights(directory / SNAPSHOTS / f"{step}.safetensors", self.variables)

    def compute_checksum(self) -> str:
        """Returns a short hexadecimal digest of the weights."""
        digest = hashlib.sha256()
        for weight in jax.tree.leaves(self.variables):
            digest.update(np.asarray(weight).tobytes())
        return digest.hexdigest()[:16]

    def open_store(
        self, features: str | Path | FeatureStore | None, missing: MissingImages
    ) -> FeatureStore | None:
        """Opens a feature store, and checks that it matches the model's feature spec.

        Args:
            features: A store or its directory. It may be None only if `missing` is "text_only".
            missing: The value of `--missing_images`.
        """
        spec = self.metadata.model.features
        check_missing_images_option(missing)
        if features is None:
            if missing == "text_only":
                return None
            raise UserError(
                f"this model needs images: give --features, a store from {spec}, "
                "or set --missing_images=text_only to do without"
            )
        store = features if isinstance(features, FeatureStore) else FeatureStore(features)
        return store.for_model(spec) if spec else store

    def drop_training_modules(self) -> Self:
        """Returns a copy without the submodules that the architecture lists in `training_only`."""
        training_only = build_model(self.metadata.model).training_only
        variables = {
            collection: {name: tree for name, tree in modules.items() if name not in training_only}
            for collection, modules in self.variables.items()
        }
        return dataclasses.replace(self, variables=variables)


def check_missing_images_option(missing_images: object) -> None:
    """Raises UserError unless `missing_images` is a value of `MissingImages`."""
    choices = get_args(MissingImages)
    if missing_images not in choices:
        raise UserError(f"missing_images is one of {choices}, not {missing_images!r}")


def _read_metadata(directory: Path) -> ModelMetadata:
    if not (directory / METADATA_FILE).is_file():
        hint = ""
        if (directory / "model").is_dir():
            hint = f"; did you mean {directory / 'model'}?"
        raise UserError(f"{directory}: not a model directory (no {METADATA_FILE}){hint}")
    return storage.read_versioned(directory / METADATA_FILE, ModelMetadata, FORMAT_VERSION)


def _find_weights(directory: Path, snapshot: int) -> Path:
    if not snapshot:
        return directory / WEIGHTS_FILE
    path = directory / SNAPSHOTS / f"{snapshot}.safetensors"
    if not path.exists():
        steps = sorted(int(file.stem) for file in path.parent.glob("*.safetensors"))
        raise UserError(f"{directory}: has no snapshot at step {snapshot}, only at {steps}")
    return path


def _write_weights(path: Path, variables: Variables) -> None:
    flat_variables = traverse_util.flatten_dict(variables, sep="/")
    arrays = {name: np.ascontiguousarray(weight) for name, weight in flat_variables.items()}
    storage.write_atomically(path, safetensors.numpy.save(arrays))


def _compute_weight_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    weights = traverse_util.flatten_dict(model.get_variable_shapes(), sep="/")
    return {name: weight.shape for name, weight in weights.items()}


def _read_weights(path: Path, spec: ModelSpec) -> Variables:
    """Reads the variables, and checks their names and shapes against the architecture's."""
    try:
        weights = safetensors.numpy.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise UserError(f"{path}: corrupt ({error})") from None
    model = build_model(spec)
    expected = load_or_compute(("weight shapes", spec), lambda: _compute_weight_shapes(model))
    mismatched = sorted(weights.keys() - expected.keys())
    for name, expected_shape in expected.items():
        if name in weights:
            if weights[name].shape != expected_shape:
                mismatched.append(name)
        elif name.split("/")[1] not in model.training_only:
            mismatched.append(name)
    if mismatched:
        raise UserError(f"{path}: weights do not match {METADATA_FILE}: {format_list(mismatched)}")
    return traverse_util.unflatten_dict(weights, sep="/")
