"""Imports a checkpoint of VTLM's original code, without running any code in it."""

import dataclasses
import logging
import pickle
import re
from pathlib import Path
from typing import Any

import safetensors.numpy
import torch

from vgmt_jax import output_safety
from vgmt_jax.data.feature_store import VTLM_DETECTOR, FeatureSpec
from vgmt_jax.errors import UserError
from vgmt_jax.features.array_pickles import NUMPY_REPLACEMENTS
from vgmt_jax.features.legacy_checkpoint import load_legacy_checkpoint
from vgmt_jax.model_io import ModelMetadata, TrainedModel
from vgmt_jax.models.noise import DropoutRates
from vgmt_jax.models.spec import ModelSpec, TransformerSettings
from vgmt_jax.paths import as_path
from vgmt_jax.pytorch.capabilities import VTLM_NORM_EPSILON
from vgmt_jax.pytorch.vtlm_layout import DROPOUT_FLAGS, NUM_REGIONS, State, from_vtlm_state
from vgmt_jax.settings import SearchSettings, parse_config
from vgmt_jax.tokenization.vtlm_bpe import VTLMTokenizer

logger = logging.getLogger(__name__)

type Flags = dict[str, Any]  # the training flags that a checkpoint stores under `params`

# Stored in the model directory, so that an export restores every tensor of the checkpoint.
UNUSED_WEIGHTS_FILE = "unused.safetensors"
# A checkpoint's flags and metrics include NumPy values.
_ALLOWED_GLOBALS = [(replacement, name) for name, replacement in NUMPY_REPLACEMENTS.items()]
_ZIP_SIGNATURE = b"PK\x03\x04"  # PyTorch saves zip archives since 1.6
# Flags that change what the weights compute, and the values that VTLM's recipes use.
_REQUIRED_FLAGS = {"scale_emb": False, "visual_relu": True, "use_lang_emb": True, "asm": False}


@dataclasses.dataclass(frozen=True)
class ImportOptions:
    """Settings that a checkpoint's flags may lack. An empty or zero value means unspecified.

    Attributes:
        detector: The name that the feature store records. Giving it marks the model as multimodal,
            unless the flags specify its type.
        source: The source language.
        target: The target language.
        heads: The number of attention heads.
    """

    detector: str = ""
    source: str = ""
    target: str = ""
    heads: int = 0


def import_checkpoint(
    checkpoint: str | Path,
    codes: str | Path,
    output: str | Path,
    options: ImportOptions | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Creates a model directory from a VTLM checkpoint.

    Args:
        checkpoint: A pre-trained or fine-tuned `.pth` file.
        codes: The file of BPE codes that it was trained with.
        output: The directory to create.
        options: Settings that the checkpoint's flags lack.
        overwrite: Whether to replace an earlier import in `output`.

    Raises:
        UserError: If the checkpoint is corrupt, contains code or has another layout.
    """
    path, codes, output = as_path(checkpoint), as_path(codes), as_path(output)
    marker = UNUSED_WEIGHTS_FILE
    with output_safety.create_directory_atomically(output, marker, overwrite=overwrite) as staging:
        content = read_checkpoint(path)
        try:
            state, flags = extract_state_dict(content), dict(content.get("params") or {})
            vocabulary = content["dico_id2word"]
            tokens = [vocabulary[token_id] for token_id in range(len(vocabulary))]
            tokenizer = VTLMTokenizer.from_codes(codes, tokens, content.get("dico_counts", {}))
            metadata = _infer_metadata(state, flags, len(tokens), options or ImportOptions(), path)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path}: not a VTLM checkpoint (it lacks {error})") from None
        variables, unused = from_vtlm_state(metadata.model, state, path)
        TrainedModel(metadata, tokenizer, variables).save(staging)
        safetensors.numpy.save_file(unused, staging / UNUSED_WEIGHTS_FILE)
    summary = f"{metadata.model.architecture}, {metadata.source} to {metadata.target}"
    if metadata.model.features:
        summary += f", on features of {metadata.model.features}"
    logger.info("%s: %s", output, summary)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Loads a PyTorch file of either format that contains only tensors and plain data."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    try:
        with torch.serialization.safe_globals(_ALLOWED_GLOBALS), path.open("rb") as file:
            if file.read(len(_ZIP_SIGNATURE)) != _ZIP_SIGNATURE:
                return load_legacy_checkpoint(file)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        match = re.search(r"GLOBAL ([\w.]+)", str(error))
        if match:
            raise UserError(f"{path}: rejected, because loading it would call {match[1]}") from None
        raise UserError(f"{path}: corrupt, or not a PyTorch checkpoint of plain data") from None
    except RuntimeError, EOFError, LookupError, OSError, ValueError, TypeError, AttributeError:
        raise UserError(f"{path}: corrupt, or not a PyTorch checkpoint") from None


def extract_state_dict(checkpoint: dict[str, Any]) -> State:
    """Merges a checkpoint's state dictionaries, as float32 arrays without any `module.` prefix."""
    if "model" in checkpoint:
        state_dicts = {"encoder": checkpoint["model"]}
    else:
        state_dicts = {"encoder": checkpoint["encoder"], "decoder": checkpoint["decoder"]}
    return {
        f"{stack}.{key.removeprefix('module.')}": tensor.detach().float().contiguous().numpy()
        for stack, state_dict in state_dicts.items()
        for key, tensor in state_dict.items()
    }


def _infer_metadata(
    state: State, flags: Flags, vocabulary_size: int, options: ImportOptions, path: Path
) -> ModelMetadata:
    for flag, expected in _REQUIRED_FLAGS.items():
        if bool(flags.get(flag, expected)) != expected:
            raise UserError(f"{path}: was trained with the unsupported {flag}={flags[flag]}")
    architecture = _infer_architecture(state, flags, options, path)
    features = None
    if architecture != "nmt":
        features = FeatureSpec(
            detector=options.detector or VTLM_DETECTOR,
            width=state["encoder.projector.linear.weight"].shape[1],
            regions=int(flags.get("num_of_regions", NUM_REGIONS)),
            labels=tuple(map(str, range(len(state["encoder.img_pred_layer.proj.bias"])))),
        )
    language_ids = flags.get("lang2id") or {"de": 0, "en": 1, "img": 2}
    languages = tuple(sorted(language_ids, key=language_ids.__getitem__))
    pairs = flags.get("mmt_steps") or flags.get("mt_steps") or [("en", "de")]
    source, target = pairs.split(",")[0].split("-") if isinstance(pairs, str) else pairs[0]
    source, target = options.source or source, options.target or target
    if source == target or not {source, target} <= set(languages):
        raise UserError(
            f"{path}: --source={source} and --target={target} must be two of its languages, "
            f"{', '.join(languages)}"
        )
    settings = _infer_transformer_settings(state, flags, options, path)
    return ModelMetadata(
        source=source,
        target=target,
        search=SearchSettings(beam=8),
        model=ModelSpec(architecture, settings, vocabulary_size, languages, features),
        tokenizer="vtlm",
        dropout=_read_dropout(flags, path),
    )


def _read_dropout(flags: Flags, path: Path) -> DropoutRates | None:
    rates = {field: float(flags[flag]) for field, flag in DROPOUT_FLAGS.items() if flag in flags}
    return parse_config(rates, DropoutRates, str(path)) if rates else None


def _infer_architecture(state: State, flags: Flags, options: ImportOptions, path: Path) -> str:
    if "decoder.embeddings.weight" not in state:
        return "masked_lm"
    # Text-only and multimodal models have the same keys, so only the flags distinguish them.
    if flags.get("mmt_steps"):
        return "mmt"
    if flags.get("mt_steps"):
        return "nmt"
    if options.detector:
        return "mmt"
    logger.warning("%s: has no mt_steps or mmt_steps; if it is multimodal, give --detector", path)
    return "nmt"


def _infer_transformer_settings(
    state: State, flags: Flags, options: ImportOptions, path: Path
) -> TransformerSettings:
    heads = options.heads or flags.get("n_heads")
    if not heads:
        raise UserError(f"{path}: does not record n_heads; give --heads")
    max_positions, width = state["encoder.position_embeddings.weight"].shape
    layer_indices = {key.split(".")[2] for key in state if key.startswith("encoder.attentions.")}
    settings = {
        "width": width,
        "feed_forward": 4 * width,
        "heads": int(heads),
        "layers": len(layer_indices),
        "norm": "post",
        "norm_epsilon": VTLM_NORM_EPSILON,
        "activation": "gelu" if flags.get("gelu_activation", True) else "relu",
        "max_positions": max_positions,
        "share_embeddings": False,
    }
    return parse_config(settings, TransformerSettings, str(path))
