"""Keeps the output of `analyze` and `report` from replacing one of their inputs."""

from collections.abc import Iterable
from pathlib import Path

from vgmt_jax import output_safety
from vgmt_jax.data.public_corpora import get_cache_directory, is_tfds_name
from vgmt_jax.experiment import workdir
from vgmt_jax.paths import as_path
from vgmt_jax.report.stored_analyses import read_analysis


def check_output(
    output: Path, input_paths: Iterable[str | Path], run_directories: Iterable[Path]
) -> None:
    """Raises UserError if writing `output` would change an input.

    Args:
        output: The file to write.
        input_paths: Files, directories or TFDS names that the caller gave.
        run_directories: Work directories. The data named by their `run.json` and their stored
            analyses counts as input. Any other directory is ignored.
    """
    if not output.exists():
        return
    names = list(map(str, input_paths))
    for run_directory in run_directories:
        if (run_directory / workdir.RUN).is_file():
            names += _list_run_inputs(run_directory)
    # A local output cannot be in a bucket, so no bucket is contacted for it.
    is_remote = "://" in str(output)
    inputs = [
        get_cache_directory() if is_tfds_name(name) else as_path(name)
        for name in names
        if name and ("://" in name) == is_remote
    ]
    output_safety.check_output_is_not_input(output, *inputs)


def _list_run_inputs(run_directory: Path) -> list[str]:
    experiment = workdir.read_run_record(run_directory).parse_common_settings()
    names = [str(run_directory / workdir.RUN), *experiment.scoring.list_paths()]
    for stage_name, stage in experiment.stages.items():
        data = experiment.get_stage_data(stage_name)
        names += [data.dir or str(run_directory / workdir.BUILT_IN_CORPUS), data.features]
        names += [data.degrade.masking, data.degrade.entities, data.degrade.words]
        if stage.init not in experiment.stages:
            names.append(stage.init)
    for model_name in (workdir.FINAL_MODEL, *experiment.stages):
        analysis = read_analysis(run_directory / model_name)
        if analysis is not None:
            names += analysis.request.list_paths()
    return names
