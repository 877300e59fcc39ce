"""The public function behind `vgmt report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from vgmt_jax.analysis.request import AnalysisOptions, AnalysisRequest
from vgmt_jax.errors import UserError
from vgmt_jax.paths import as_path
from vgmt_jax.report.gather import gather_runs
from vgmt_jax.report.output_checks import check_output
from vgmt_jax.report.page import render_report
from vgmt_jax.report.runs import Run
from vgmt_jax.storage import open_atomically


def write_report(
    runs: str | Path | Sequence[str | Path],
    output: str | Path = "report.html",
    *,
    images: str | Path | None = None,
    **options: Unpack[AnalysisOptions],
) -> list[Run]:
    """Compares finished runs on one HTML page, and analyzes each model that needs it.

    Args:
        runs: One work directory or several. The first is the baseline of the paired tests.
        output: The HTML file to write.
        images: The directory of images that the features came from, to show them on the page.
        **options: See `AnalysisOptions`. They override each run's own settings.

    Returns:
        The results and analyses of each run.
    """
    if not isinstance(runs, Sequence) or isinstance(runs, str):
        runs = [runs]
    run_directories = [as_path(run) for run in runs]
    if not run_directories:
        raise UserError("runs must name at least one work directory")
    output_path = as_path(output)
    image_directory = None if images is None else as_path(images)
    overrides = AnalysisRequest(data="").apply_options(options)
    overrides.scoring.check()
    input_paths = [*run_directories, images or "", *overrides.list_paths()]
    check_output(output_path, input_paths, run_directories)
    with open_atomically(output_path) as file:  # opened first, so that a bad path fails early
        gathered_runs = gather_runs(run_directories, options)
        page = render_report(gathered_runs, image_directory, overrides.scoring.metrics)
        file.write(page.encode())
    return gathered_runs
