"""Runs an experiment: prepares it, trains each stage, then translates and scores the test sets."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from vgmt_jax import distributed, runtime, storage
from vgmt_jax.data import scenes
from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.translator import Translator
from vgmt_jax.evaluation.evaluate import evaluate_all
from vgmt_jax.evaluation.overlap import count_overlap, describe_overlap
from vgmt_jax.evaluation.results import Overlap, Results
from vgmt_jax.experiment.config import load_config, parse_experiment
from vgmt_jax.experiment.preparation import Stage, prepare_stages
from vgmt_jax.experiment.schema import Experiment
from vgmt_jax.experiment.stage import run_stage
from vgmt_jax.experiment.training_text import read_training_splits
from vgmt_jax.experiment.workdir import REFERENCES, RESULTS, TRANSLATIONS, open_workdir
from vgmt_jax.paths import as_path
from vgmt_jax.text_files import encode_lines

logger = logging.getLogger(__name__)

_NUM_LOGGED_EXAMPLES = 3


def train(config: ConfigDict | str | Path, workdir: str | Path) -> Results:
    """Runs an experiment, or resumes it, as `vgmt train` does.

    Args:
        config: The result of `load_config`, or a name or file to give to it.
        workdir: The work directory. Stages that an earlier call finished there are skipped.

    Returns:
        Each test set's scores, as `results.json` holds them. Empty if the last stage does not
        translate, or `train.score_tests` is false.

    Raises:
        UserError: The config or the data is invalid, or `workdir` holds another experiment.
    """
    experiment = parse_experiment(load_config(config) if isinstance(config, str | Path) else config)
    with open_workdir(as_path(workdir), experiment) as opened:
        if not all(experiment.get_stage_data(name).dir for name in experiment.stages):
            logger.info("No config.data.dir: using the built-in corpus of synthetic scenes")
        stages = prepare_stages(experiment, opened)
        _log_devices(experiment)
        for index, stage in enumerate(stages):
            run_stage(stage, stages[:index], experiment, opened)
        logger.info("The model is in %s", stages[-1].directory)
        overlaps = distributed.run_on_main_process(lambda: _count_train_overlap(stages))
        for name, overlap in overlaps.items():
            logger.warning("%s", describe_overlap(name, overlap))
        return _evaluate_stage(stages[-1], overlaps, experiment, opened.path)


def _log_devices(experiment: Experiment) -> None:
    logger.info(
        "Training on %s in %s", runtime.describe_devices(), experiment.train.resolved_precision
    )
    if runtime.has_unused_gpu():
        logger.warning(
            "This machine has an NVIDIA GPU that JAX does not use: in a checkout, run "
            "`pip install '.[cuda]'`, or set JAX_PLATFORMS=cuda to see JAX's error"
        )


def _count_train_overlap(stages: Sequence[Stage]) -> dict[str, Overlap]:
    """Counts the last stage's held-out lines that occur in any text its model was trained on."""
    data = stages[-1].data
    held_out = data.tests.get_held_out_splits() if data.tests else {}
    if len(data.val.text) == 2:
        held_out["val"] = data.val
    splits = [
        split for stage in stages for split in (stage.data.read_train(), *stage.data.monolingual)
    ]
    distinct = {id(split.text): split for split in splits}  # stages often share their text
    init_directory = stages[0].init_directory
    inherited = read_training_splits([init_directory] if init_directory else [])
    return count_overlap(held_out, itertools.chain(distinct.values(), inherited))


def _evaluate_stage(
    stage: Stage, overlaps: dict[str, Overlap], experiment: Experiment, workdir: Path
) -> Results:
    """Scores the stage's model on its test sets, and writes the results and the translations."""
    data = stage.data.tests
    if data is None:
        return {}
    if "val" in overlaps and overlaps["val"]["pairs"]:
        # The weights were selected on `val`, so its overlap belongs in the results too.
        data = dataclasses.replace(data, splits=data.splits | {"val": stage.data.val})
    is_built_in = not experiment.get_stage_data(stage.name).dir
    has_image_words = is_built_in and stage.metadata.target == "de"
    evaluation = evaluate_all(
        Translator.load(stage.directory),
        data,
        experiment.scoring,
        overlaps=overlaps,
        image_word_choices=scenes.IMAGE_WORDS if has_image_words else None,
    )

    def write_outputs() -> None:
        for name, split in data.splits.items():
            _write_texts(workdir, name, split, evaluation.translations[name])
        storage.write_json(workdir / RESULTS, evaluation.results)

    distributed.run_on_main_process(write_outputs)
    for name, split in data.splits.items():
        examples = zip(split.source, evaluation.translations[name], split.target, strict=True)
        for example in itertools.islice(examples, _NUM_LOGGED_EXAMPLES):
            logger.info("\n  source       %s\n  translation  %s\n  reference    %s", *example)
    return evaluation.results


def _write_texts(workdir: Path, name: str, split: Split, translations: list[str]) -> None:
    source, target = split.text
    files = {
        workdir / TRANSLATIONS / f"{name}.{target}": translations,
        workdir / REFERENCES / f"{name}.{source}": split.source,
        workdir / REFERENCES / f"{name}.{target}": split.target,
    }
    for path, lines in files.items():
        path.parent.mkdir(exist_ok=True)
        storage.write_atomically(path, encode_lines(split.scatter_to_lines(lines)))
