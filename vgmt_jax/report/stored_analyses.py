"""The analyses in a work directory: reading, saving, and recomputing those that are outdated."""

import logging
from collections.abc import Collection
from pathlib import Path

import msgspec

from vgmt_jax import storage
from vgmt_jax.analysis.analyze import run_analyses
from vgmt_jax.analysis.inputs import load_inputs
from vgmt_jax.analysis.migration import FIRST_CALIBRATED_VERSION, remove_outdated_results
from vgmt_jax.analysis.records import FORMAT_VERSION, Analysis
from vgmt_jax.analysis.request import AnalysisOptions, AnalysisRequest
from vgmt_jax.data.public_corpora import find_corpus, is_tfds_name
from vgmt_jax.errors import UserError
from vgmt_jax.experiment import workdir
from vgmt_jax.experiment.training_text import read_training_splits
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.paths import as_path
from vgmt_jax.registry import METRICS

logger = logging.getLogger(__name__)


def get_analysis_path(model_directory: Path) -> Path | None:
    """Returns the path of a model's analysis, or None if the model is not in a work directory."""
    model_directory = model_directory.resolve()
    if not (model_directory.parent / workdir.RUN).exists():
        return None
    return model_directory.parent / workdir.ANALYSES / f"{model_directory.name}.json"


def read_analysis(model_directory: Path) -> Analysis | None:
    """Returns the model's stored analysis, in any format version, or None if it has none."""
    path = get_analysis_path(model_directory)
    if path is None or not path.exists():
        return None
    return storage.read_versioned(path, Analysis, FORMAT_VERSION)


def cache_analysis(model_directory: Path, analysis: Analysis) -> Path | None:
    """Saves an analysis in the model's work directory.

    Returns:
        The file's path, or None if there is no work directory or it is not writable.
    """
    path = get_analysis_path(model_directory)
    if path is None:
        return None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.write_json(path, analysis)
    except OSError as error:
        logger.info("The analysis is not saved in its work directory: %s", error)
        return None
    return path


def compute_analysis(
    model_directory: Path, trained: TrainedModel, request: AnalysisRequest
) -> Analysis:
    """Analyzes `trained`. Its work directory, if it has one, names the training data."""
    inputs = load_inputs(trained, request)
    return run_analyses(inputs, read_training_splits([model_directory], inputs.corpus))


def load_or_compute_analysis(
    model_directory: Path,
    run_request: AnalysisRequest,
    options: AnalysisOptions,
    *,
    has_built_in_corpus: bool,
    translated_splits: Collection[str],
) -> Analysis:
    """Returns the stored analysis if it is current, and otherwise computes and caches one.

    An analysis of an older format is recomputed. If its data is gone, its valid results are used.

    Args:
        model_directory: A model in a work directory.
        run_request: The request that the run's config implies, used if no analysis is stored.
        options: Overrides of the stored request, or of `run_request`.
        has_built_in_corpus: Whether the corpus is in the work directory, and so moves with it.
        translated_splits: The splits whose translations the run stores. A further metric is
            computed from those, so it needs no new analysis.
    """
    trained, stored = TrainedModel.load(model_directory), read_analysis(model_directory)
    request, outdated = run_request, None
    if stored is not None:
        request = stored.request
        has_same_weights = stored.weights_checksum == trained.compute_checksum()
        if has_same_weights and _satisfies_options(stored, options, translated_splits):
            if stored.format_version == FORMAT_VERSION:
                return stored
            outdated = stored
        if has_built_in_corpus and not _has_data(request):
            request = msgspec.structs.replace(
                request, data=run_request.data, features=run_request.features
            )
    request = _remove_unloaded_metrics(request).apply_options(options)
    try:
        if not find_corpus(request.data, trained.metadata.source, trained.metadata.target).is_dir():
            raise UserError(
                f"{request.data}: no such directory; set --data to the corpus of {model_directory}"
            )
        logger.info("Analyzing %s", model_directory)
        analysis = compute_analysis(model_directory, trained, request)
    except (UserError, FileNotFoundError) as error:
        if outdated is None:
            raise
        if outdated.format_version >= FIRST_CALIBRATED_VERSION:
            return outdated
        logger.warning(
            "%s: the analysis is outdated, so its tests are omitted: %s", model_directory, error
        )
        return remove_outdated_results(outdated, str(error))
    cache_analysis(model_directory, analysis)
    return analysis


def _has_data(request: AnalysisRequest) -> bool:
    return is_tfds_name(request.data) or as_path(request.data).exists()


def _satisfies_options(
    analysis: Analysis, options: AnalysisOptions, translated_splits: Collection[str]
) -> bool:
    if analysis.request.apply_options(options | {"metrics": ()}) != analysis.request:
        return False
    scores = analysis.findings.scores
    if scores is None or analysis.split in translated_splits:
        return True
    return all(name in scores for name in options.get("metrics") or ())


def _remove_unloaded_metrics(request: AnalysisRequest) -> AnalysisRequest:
    """The report shows the stored value of a plugin's metric without needing the plugin."""
    metrics = tuple(name for name in request.scoring.metrics if name in METRICS.list_names())
    scoring = msgspec.structs.replace(request.scoring, metrics=metrics)
    return msgspec.structs.replace(request, scoring=scoring)
