"""Writes a model in another format, atomically."""

import dataclasses
import importlib
import logging
from pathlib import Path

import msgspec

from vgmt_jax import __version__, output_safety, storage
from vgmt_jax.errors import UserError, require_extra
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.noise import DropoutRates
from vgmt_jax.paths import as_path

logger = logging.getLogger(__name__)

# The optional dependency of each format. `<format>_export.write_export` writes it, and only the
# chosen module is imported.
_FORMAT_EXTRAS = {"transformers": "torch", "vtlm": "torch", "ctranslate2": "ctranslate2"}
METADATA_FILE = "vgmt_export.json"


def export(
    model: str | Path,
    output: str | Path,
    format_name: str = "transformers",
    *,
    overwrite: bool = False,
) -> None:
    """Exports a model, and checks the export against it.

    Args:
        model: A model directory.
        output: The directory to create.
        format_name: "transformers", "vtlm" or "ctranslate2".
        overwrite: Whether to replace an earlier export in `output`.

    Raises:
        UserError: If the format cannot express the model or the check fails. Nothing is written.
    """
    if format_name not in _FORMAT_EXTRAS:
        raise UserError(f"format_name={format_name!r} must be one of {', '.join(_FORMAT_EXTRAS)}")
    model, output = as_path(model), as_path(output)
    trained = TrainedModel.load(model)
    if trained.metadata.dropout is None:
        metadata = msgspec.structs.replace(trained.metadata, dropout=_read_stage_dropout(model))
        trained = dataclasses.replace(trained, metadata=metadata)
    if trained.metadata.tokenizer == "vtlm" and format_name != "vtlm":
        raise UserError(
            f"{model}: {format_name} has no tokenizer for VTLM's Moses and BPE pipeline; "
            "use --format=vtlm"
        )
    with require_extra(_FORMAT_EXTRAS[format_name]):
        writer = importlib.import_module(f"vgmt_jax.pytorch.{format_name}_export")
    with output_safety.create_directory_atomically(
        output, METADATA_FILE, overwrite=overwrite
    ) as staging:
        writer.write_export(trained, model, staging)
        export_metadata = {
            "format": format_name,
            "vgmt_jax": __version__,
            "weights": trained.compute_checksum(),
            "source": trained.metadata.source,
            "max_sentences": trained.metadata.max_sentences,
        }
        storage.write_json(staging / METADATA_FILE, export_metadata)
    logger.info("%s: written, and checked against %s", output, model)


def _read_stage_dropout(model_directory: Path) -> DropoutRates | None:
    """Reads the rates from the work directory's `run.json`, since a version 1 model has none."""
    model_directory = model_directory.resolve()
    run_path = model_directory.parent / "run.json"
    if not run_path.exists():
        return None
    try:
        stages = msgspec.json.decode(run_path.read_bytes())["config"]["stages"]
        stage_name = list(stages)[-1] if model_directory.name == "model" else model_directory.name
        if stage_name not in stages:
            return None
        return msgspec.convert(stages[stage_name]["dropout"], DropoutRates)
    except (msgspec.DecodeError, LookupError, TypeError) as error:
        raise UserError(f"{run_path}: cannot read the stage's dropout ({error!r})") from None
