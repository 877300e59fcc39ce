"""The public function behind `vgmt analyze`.

It is above `analysis/` because it reads and writes the model's work directory.
"""

import logging
from pathlib import Path
from typing import Unpack

from vgmt_jax import storage
from vgmt_jax.analysis.records import Analysis
from vgmt_jax.analysis.request import AnalysisOptions, AnalysisRequest
from vgmt_jax.errors import UserError
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.paths import as_path
from vgmt_jax.report.output_checks import check_output
from vgmt_jax.report.stored_analyses import cache_analysis, compute_analysis

logger = logging.getLogger(__name__)


def analyze(
    model: str | Path, *, output: str | Path | None = None, **options: Unpack[AnalysisOptions]
) -> Analysis:
    """Runs every analysis that applies to a model, and decides whether it uses the image.

    Args:
        model: A model directory.
        output: A JSON file for the result. By default, the result is saved in the model's work
            directory, if it has a writable one, where `write_report` finds it.
        **options: See `AnalysisOptions`. `data` is required.

    Returns:
        The verdict, the result of each analysis, and the reason for each that did not run.
    """
    model_directory = as_path(model)
    request = AnalysisRequest(data="").apply_options(options)
    if not request.data:
        raise UserError("analyze needs data: Multi30k, or a corpus directory")
    output_path = None if output is None else as_path(output)
    if output_path is not None:
        run_directory = model_directory.resolve().parent
        check_output(output_path, [model_directory, *request.list_paths()], [run_directory])
        output_path.parent.mkdir(parents=True, exist_ok=True)
    analysis = compute_analysis(model_directory, TrainedModel.load(model_directory), request)
    if output_path is None:
        output_path = cache_analysis(model_directory, analysis)
    else:
        storage.write_json(output_path, analysis)
    if output_path is None:
        logger.info("Give --output to save all results")
    else:
        logger.info("All results are in %s", output_path)
    return analysis
