"""Finds the text that a saved model was trained on, through its work directory's `run.json`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.splits import Split
from vgmt_jax.evaluation.overlap import read_for_overlap
from vgmt_jax.experiment.workdir import BUILT_IN_CORPUS, RUN, read_run_record


def read_training_splits(
    model_directories: Iterable[Path], fallback: Corpus | None = None
) -> Iterator[Split]:
    """Yields the training split of each stage that led to the models, reading one at a time.

    Args:
        model_directories: The models. The stages of their init models count too.
        fallback: Its training split is used for a stage whose corpus is not a local directory,
            and for a model outside a work directory.
    """
    corpora: dict[tuple[Path, tuple[str, ...]], Corpus] = {}
    for directory in model_directories:
        for recorded in _find_training_corpora(directory.resolve(), set()):
            if corpus := recorded or fallback:
                corpora[corpus.directory.resolve(), tuple(sorted(corpus.languages))] = corpus
    for corpus in corpora.values():
        if split := read_for_overlap(corpus, "train"):
            yield split


def _find_training_corpora(model_directory: Path, visited: set[Path]) -> Iterator[Corpus | None]:
    """Yields each stage's corpus up to the model's own stage; None if it is unknown or missing."""
    workdir = model_directory.parent
    if model_directory in visited or not (workdir / RUN).is_file():
        yield None
        return
    experiment = read_run_record(workdir).parse_common_settings()
    for name, stage in experiment.stages.items():
        if stage.init and stage.init not in experiment.stages:
            init_directory = Path(stage.init).expanduser().resolve()
            yield from _find_training_corpora(init_directory, visited | {model_directory})
        data = experiment.get_stage_data(name)
        directory = Path(data.dir).expanduser() if data.dir else workdir / BUILT_IN_CORPUS
        if directory.is_dir():
            parallel = Corpus(directory, data.source, data.target)
            yield parallel if parallel.has_split("train") else Corpus(directory, data.source)
        else:
            yield None
        if name == model_directory.name:
            return
