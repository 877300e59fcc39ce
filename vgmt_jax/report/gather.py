"""Reads finished work directories into the records that the report renders."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import msgspec

from vgmt_jax.analysis.records import Analysis
from vgmt_jax.analysis.request import AnalysisOptions, AnalysisRequest
from vgmt_jax.errors import UserError
from vgmt_jax.evaluation.results import Results
from vgmt_jax.experiment import workdir
from vgmt_jax.experiment.schema import Experiment
from vgmt_jax.model_io import METADATA_FILE
from vgmt_jax.models.architectures import get_architecture
from vgmt_jax.report.runs import Run, SplitText
from vgmt_jax.report.stored_analyses import load_or_compute_analysis
from vgmt_jax.report.training_loss import read_training_loss
from vgmt_jax.tasks.base import Task
from vgmt_jax.text_files import read_aligned


def gather_runs(directories: Sequence[Path], options: AnalysisOptions) -> list[Run]:
    """Reads each work directory once, and analyzes the models without a current analysis.

    Args:
        directories: Finished work directories. All are checked before any analysis starts.
        options: Overrides of each run's own analysis settings.
    """
    directories = list({directory.resolve(): directory for directory in directories}.values())
    records = [_read_finished_record(directory) for directory in directories]
    experiments = [record.parse_experiment() for record in records]
    name_counts = collections.Counter(directory.resolve().name for directory in directories)
    runs = []
    for directory, record, experiment in zip(directories, records, experiments, strict=True):
        name = directory.resolve().name
        if name_counts[name] > 1:
            name = str(directory)
        runs.append(_gather_run(name, directory, record, experiment, options))
    return runs


def _read_finished_record(directory: Path) -> workdir.RunRecord:
    record = workdir.read_run_record(directory)
    last_stage = record.stages.get(list(record.config["stages"])[-1])
    has_model = (directory / workdir.FINAL_MODEL / METADATA_FILE).exists()
    if last_stage is None or last_stage.stop_reason is None or not has_model:
        raise UserError(
            f"{directory}: has no finished translation model; run its command again to finish it"
        )
    return record


def _gather_run(
    name: str,
    directory: Path,
    record: workdir.RunRecord,
    experiment: Experiment,
    options: AnalysisOptions,
) -> Run:
    tasks = [experiment.build_task(stage_name) for stage_name in experiment.stages]
    first_task, last_stage = tasks[0], tasks[-1].stage_name
    data = experiment.get_stage_data(last_stage)
    results = _read_results(directory)
    texts = {
        split_name: _read_split_text(directory, split_name, data.source, data.target)
        for split_name, scores in results.items()
        if "bleu" in scores
    }

    def load_analysis(model_name: str) -> Analysis:
        return load_or_compute_analysis(
            directory / model_name,
            _make_run_request(directory, experiment, last_stage),
            options,
            has_built_in_corpus=not data.dir,
            translated_splits=texts,
        )

    analysis, pretrained_analysis = load_analysis(workdir.FINAL_MODEL), None
    if not get_architecture(first_task.settings.architecture).translates:
        pretrained_analysis = load_analysis(first_task.stage_name)
    identity = workdir.get_identity(experiment) | record.checksums | {"seed": None}
    validations = record.stages[last_stage].validations
    return Run(
        name=name,
        system=", then ".join(map(_describe_stage, tasks)),
        languages=(data.source, data.target),
        seed_group=repr((identity, [stage.steps for stage in record.stages.values()])),
        is_degraded=data.degrade.is_enabled,
        steps=sum(record.stages[task.stage_name].steps for task in tasks if task.translates),
        validation_bleu={
            step: metrics["bleu_tokenized"]
            for step, metrics in validations.items()
            if "bleu_tokenized" in metrics  # a plugin's task may validate without translating
        },
        results=results,
        texts=texts,
        analysis=analysis,
        pretrained_analysis=pretrained_analysis,
        training_loss=read_training_loss(directory / workdir.TENSORBOARD / last_stage),
    )


def _make_run_request(directory: Path, experiment: Experiment, stage_name: str) -> AnalysisRequest:
    """Returns the request that analyzes a model on the data of one of the run's stages."""
    data = experiment.get_stage_data(stage_name)
    built_in_corpus = directory / workdir.BUILT_IN_CORPUS
    return AnalysisRequest(
        data=data.dir or str(built_in_corpus),
        features=data.features if data.dir else str(built_in_corpus / "features"),
        missing_images=data.missing_images,
        split="" if experiment.train.score_tests else "val",
        scoring=experiment.scoring,
    )


def _describe_stage(task: Task) -> str:
    """Appends the last two components of an `init` that is a directory, not an earlier stage."""
    init_components = Path(task.settings.init).parts
    if len(init_components) > 1:
        return f"{task.describe()} from {'/'.join(init_components[-2:])}"
    return task.describe()


def _read_results(directory: Path) -> Results:
    path = directory / workdir.RESULTS
    if not path.exists():
        return {}
    try:  # decoding as `Results` would drop the keys of plugins' metrics
        results = msgspec.json.decode(path.read_bytes(), type=dict[str, dict[str, Any]])
    except msgspec.DecodeError as error:
        raise UserError(f"{path}: corrupt ({error})") from None
    return cast(Results, results)


def _read_split_text(directory: Path, split_name: str, source: str, target: str) -> SplitText:
    columns = read_aligned(
        [
            directory / workdir.REFERENCES / f"{split_name}.{source}",
            directory / workdir.REFERENCES / f"{split_name}.{target}",
            directory / workdir.TRANSLATIONS / f"{split_name}.{target}",
        ]
    )
    scored_indices = [index for index, line in enumerate(columns[0]) if line]  # blank if skipped
    return SplitText(*([column[index] for index in scored_indices] for column in columns))
