"""Writes a directory for Hugging Face Transformers, which needs neither JAX nor this package."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
import transformers

from vgmt_jax import __version__, storage
from vgmt_jax.data.records import Batch
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.spec import ModelSpec
from vgmt_jax.progress import quiet_transformers
from vgmt_jax.pytorch.capabilities import fits_stock_bart, fits_stock_xlm
from vgmt_jax.pytorch.modules.modeling_parts import VgmtConfig
from vgmt_jax.pytorch.self_check import SelfCheck
from vgmt_jax.pytorch.standalone_code import copy_class_source, import_sources, write_sources
from vgmt_jax.pytorch.transformers_models import convert_to_torch, convert_to_xlm
from vgmt_jax.pytorch.transformers_tokenizer import make_tokenizer
from vgmt_jax.registry import EXTRACTORS

WITH_REGIONS = "with_regions"  # the subdirectory of an XLM export that has the full vTLM model
_CONFIG_CLASS_TEMPLATE = '''

class {config_name}({port_name}.config_class):
    """Transformers maps each config class to one model class, so each model needs its own."""

    model_type = {model_type}


{port_name}.config_class = {config_name}
'''


@quiet_transformers()
def write_export(trained: TrainedModel, model_directory: Path, output_directory: Path) -> None:
    """Writes the model, its code, its tokenizer and a model card, and checks them against JAX."""
    spec, check = trained.metadata.model, SelfCheck(trained)
    if fits_stock_xlm(spec):
        xlm = convert_to_xlm(trained.metadata, trained.variables)
        _write_model(xlm, spec, check, check.batch._replace(regions=None), output_directory)
        if spec.features:
            model = convert_to_torch(trained.metadata, trained.variables)
            _write_model(model, spec, check, check.batch, output_directory / WITH_REGIONS)
    else:
        model = convert_to_torch(trained.metadata, trained.variables)
        _write_model(model, spec, check, check.batch, output_directory)
    _write_tokenizer(trained, output_directory)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(output_directory)
    check.check_token_ids([ids[1:-1] for ids in tokenizer(check.sentences)["input_ids"]])
    _write_model_card(trained, model_directory, output_directory)


def make_torch_inputs(batch: Batch) -> dict[str, torch.Tensor]:
    """Returns an exported model's keyword arguments for an unpacked `batch`."""
    text = {"input_ids": batch.source.tokens, "attention_mask": batch.source.segments}
    if batch.target is None:
        text |= {"langs": batch.source.languages, "position_ids": batch.source.positions}
    else:
        text["decoder_input_ids"] = batch.target.tokens
    inputs = {name: torch.tensor(array).long() for name, array in text.items()}
    if batch.regions is not None:
        inputs["features"] = torch.tensor(batch.regions.features)
        inputs["boxes"] = torch.tensor(batch.regions.boxes)
        inputs["region_mask"] = torch.tensor(batch.regions.mask)
    return inputs


def _write_model(
    model: Any, spec: ModelSpec, check: SelfCheck, batch: Batch, directory: Path
) -> None:
    """Saves the weights, the config and the code, then checks the saved files on `batch`."""
    class_name, expected_logits = type(model).__name__, check.compute_jax_logits(batch)
    # The original runs first, so that a traceback from a port points to the user's own file.
    check.check_logits(_compute_logits(model, batch), expected_logits)
    sources = copy_class_source(type(model))
    module_name = next(iter(sources))
    auto_map = {_get_auto_class(spec): f"{module_name}.{class_name}"}
    model_type = model.config.model_type
    if isinstance(model.config, VgmtConfig):
        config_name = type(model.config).__name__
        if type(model.config) is VgmtConfig or type(model.config).__module__ != model.__module__:
            config_name, model_type = f"{class_name}ExportConfig", f"vgmt_{spec.architecture}"
            sources[module_name] += _CONFIG_CLASS_TEMPLATE.format(
                config_name=config_name, port_name=class_name, model_type=json.dumps(model_type)
            )
        auto_map["AutoConfig"] = f"{module_name}.{config_name}"
    model.save_pretrained(directory)
    _update_json(directory / "config.json", {"auto_map": auto_map, "model_type": model_type})
    write_sources(sources, directory)
    with import_sources(sources) as module:
        saved_model = getattr(module, class_name).from_pretrained(directory)
        check.check_logits(_compute_logits(saved_model, batch), expected_logits)


def _get_auto_class(spec: ModelSpec) -> str:
    return "AutoModelForSeq2SeqLM" if build_model(spec).translates else "AutoModelForMaskedLM"


@torch.no_grad()
def _compute_logits(model: Any, batch: Batch) -> np.ndarray:
    return model(**make_torch_inputs(batch)).logits.numpy()


def _write_tokenizer(trained: TrainedModel, directory: Path) -> None:
    tokenizer = make_tokenizer(trained.tokenizer, trained.metadata.model.transformer.max_positions)
    tokenizer.register_for_auto_class()
    tokenizer.save_pretrained(directory)
    # Without `trust_remote_code` it loads as the stock class, which lacks only `text_target`.
    stock_class = {"tokenizer_class": "PreTrainedTokenizerFast"}
    _update_json(directory / "tokenizer_config.json", stock_class)


def _update_json(path: Path, values: Mapping[str, object]) -> None:
    storage.write_json(path, {**json.loads(path.read_bytes()), **values})


def _copy_image_encoder(spec: ModelSpec, directory: Path) -> str:
    """Copies the extractor's standalone code, if it has any, and returns its module name."""
    if not spec.features or spec.features.extractor not in EXTRACTORS.list_names():
        return ""
    source = EXTRACTORS.get(spec.features.extractor).standalone_source
    if source is None:
        return ""
    shutil.copyfile(source, directory / source.name)
    return source.stem


def _write_model_card(trained: TrainedModel, model_directory: Path, output_directory: Path) -> None:
    """Writes `README.md`. A work directory's final model gets the scores in its `results.json`."""
    spec, model = trained.metadata.model, build_model(trained.metadata.model)
    model_directory = model_directory.resolve()
    results_path = model_directory.parent / "results.json"
    results = {}
    if model_directory.name == "model" and results_path.exists():
        results = json.loads(results_path.read_bytes())
    template = Path(__file__).with_name("model_card.md.jinja").read_text("utf-8")
    text = jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        metadata=trained.metadata,
        auto_class=_get_auto_class(spec),
        translates=model.translates,
        uses_images=model.sees_pictures,
        is_bart=fits_stock_bart(spec),
        is_xlm=fits_stock_xlm(spec),
        encoder_module=_copy_image_encoder(spec, output_directory),
        results=results,
        version=__version__,
    )
    (output_directory / "README.md").write_text(text, "utf-8")
