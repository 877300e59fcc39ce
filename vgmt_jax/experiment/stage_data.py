"""Reads the splits that each stage is trained, validated and tested on."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from vgmt_jax import distributed
from vgmt_jax.data import scenes
from vgmt_jax.data.captions import is_caption_corpus, read_captions
from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.feature_store import MANIFEST_FILE, FeatureSpec, FeatureStore
from vgmt_jax.data.mentions import degrade_split
from vgmt_jax.data.public_corpora import find_corpus
from vgmt_jax.data.splits import MissingImages, Split, make_split
from vgmt_jax.errors import UserError
from vgmt_jax.evaluation.data import EvaluationData, load_evaluation_data
from vgmt_jax.experiment.schema import DataSettings, Experiment
from vgmt_jax.experiment.workdir import BUILT_IN_CORPUS
from vgmt_jax.models.architectures import get_architecture
from vgmt_jax.output_safety import create_directory_atomically
from vgmt_jax.tasks.base import Task
from vgmt_jax.text_files import normalize_text, read_lines

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class StageData:
    """One stage's raw text and feature store."""

    read_train: Callable[[], Split]  # cached; a resumed run trains without calling it
    fingerprint: str  # of all that `read_train` reads; empty if the text must always be read
    store: FeatureStore | None
    val: Split
    tests: EvaluationData | None = None
    monolingual: tuple[Split, ...] = ()


class StageDataReader:
    """Reads each split and store once, however many stages use it.

    Attributes:
        feature_spec: The features that all stages take: the init model's, or else those of the
            first store that was opened.
    """

    def __init__(
        self, experiment: Experiment, workdir: Path, feature_spec: FeatureSpec | None
    ) -> None:
        self._experiment, self._workdir = experiment, workdir
        self.feature_spec = feature_spec
        self._open_corpus = functools.cache(Corpus)
        self._read_split = functools.cache(Corpus.read)
        self._stores: dict[str, FeatureStore] = {}

    def read(self, task: Task, *, with_tests: bool) -> StageData:
        """Reads and checks the data of `task`'s stage, and its test sets if `with_tests`."""
        data = self._experiment.get_stage_data(task.stage_name)
        if not data.dir:
            data = _prepare_built_in_corpus(data, self._workdir / BUILT_IN_CORPUS)
        sees_images = get_architecture(task.settings.architecture).sees_pictures
        store = self._open_store(task, data) if sees_images or task.trains_on_images else None
        directory = find_corpus(data.dir, data.source, data.target)
        if task.trains_on_captions:
            return self._read_captions(task, directory, data, store)

        corpus = self._open_corpus(directory, data.source, data.target)
        # A model that translates without images is validated on every sentence.
        val_missing = "text_only" if task.translates and not sees_images else data.missing_images
        stage_data = self._read_corpus(corpus, store, data.missing_images, val_missing)
        is_degraded = task.translates and data.degrade.is_enabled
        if is_degraded:
            read_intact = stage_data.read_train
            stage_data = StageData(
                read_train=functools.cache(lambda: degrade_split(read_intact(), data.degrade)),
                fingerprint="",
                store=store,
                val=degrade_split(stage_data.val, data.degrade),
            )
        if with_tests and task.translates:
            tests = load_evaluation_data(
                corpus,
                None,
                store=store,
                missing_images=data.missing_images,
                sees_images=sees_images,
                scoring=self._experiment.scoring,
                degradation=data.degrade if is_degraded else None,
            )
            stage_data = dataclasses.replace(stage_data, tests=tests)
        if task.uses_monolingual_text:
            monolingual = _read_monolingual_splits(corpus, stage_data.read_train())
            stage_data = dataclasses.replace(stage_data, monolingual=monolingual)
        return stage_data

    def _read_captions(
        self, task: Task, directory: Path, data: DataSettings, store: FeatureStore | None
    ) -> StageData:
        if store and is_caption_corpus(directory):
            train, val = read_captions(directory, data.source, store, data.missing_images)
            _check_has_images(train)
            return StageData(lambda: train, "", store, val)
        missing_images = data.missing_images
        if missing_images == "text_only":
            logger.info("%s: this stage skips the sentences that have no image", task.stage_name)
            missing_images = "skip"
        corpus = self._open_corpus(directory, data.source)
        return self._read_corpus(corpus, store, missing_images, missing_images)

    def _read_corpus(
        self,
        corpus: Corpus,
        store: FeatureStore | None,
        train_missing: MissingImages,
        val_missing: MissingImages,
    ) -> StageData:
        def read_train() -> Split:
            split = self._read_split(corpus, "train", store, train_missing)
            _check_has_images(split)
            return split

        fingerprint = _compute_fingerprint(corpus.list_files("train", store, train_missing), store)
        val = self._read_split(corpus, "val", store, val_missing)
        if not len(val):  # all its sentences were skipped
            _check_has_images(val)
        return StageData(read_train, fingerprint, store, val)

    def _open_store(self, task: Task, data: DataSettings) -> FeatureStore:
        if not data.features:
            raise UserError(
                f"the {task.stage_name} stage needs images: set --config.data.features to a store "
                "from `vgmt extract`, or use a text-only config"
            )
        if data.features not in self._stores:
            store = FeatureStore(data.features)
            self.feature_spec = self.feature_spec or store.spec
            self._stores[data.features] = store.for_model(self.feature_spec)
        task.check_store(self._stores[data.features])
        return self._stores[data.features]


def _prepare_built_in_corpus(data: DataSettings, directory: Path) -> DataSettings:
    """Generates the built-in corpus in `directory` if needed, and returns `data` with its paths."""
    if data.features or {data.source, data.target} != {"en", "de"}:
        raise UserError(
            "config.data.dir is not set, and the built-in corpus has only English, German and its "
            "own features"
        )
    features = directory / "features"

    def generate_or_check() -> None:
        if not (directory.exists() and any(directory.iterdir())):
            with create_directory_atomically(directory, "", overwrite=False) as staging_directory:
                scenes.write_corpus(staging_directory)
        if not (features / MANIFEST_FILE).exists() or FeatureStore(features).spec != scenes.SPEC:
            raise UserError(
                f"{directory}: is not the built-in corpus; give --config.data.dir={directory} to "
                "train on it, or move it"
            )

    distributed.run_on_main_process(generate_or_check)
    return msgspec.structs.replace(data, dir=str(directory), features=str(features))


def _read_monolingual_splits(corpus: Corpus, train: Split) -> tuple[Split, ...]:
    """Returns a split for each file, without blank lines or lines of any parallel split."""
    held_out = [corpus.read(name, None, "error") for name in ("val", *corpus.list_test_names())]
    splits = []
    for language in train.text:
        excluded = {""}.union(*(split.text[language] for split in (train, *held_out)))
        for path in corpus.list_monolingual_files(language):
            lines = [normalize_text(line) for line in read_lines(path)]
            split = make_split(path, {language: lines}, lines, path, None, "error")
            splits.append(split.select(np.array([line not in excluded for line in lines], bool)))
    if not any(splits):
        message = "%s: has no mono.%s, mono.%s or task 2, so there are no synthetic pairs"
        logger.warning(message, corpus.directory, *train.text)
    return tuple(split for split in splits if len(split))


def _compute_fingerprint(files: list[Path], store: FeatureStore | None) -> str:
    def hash_file(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    digests = distributed.run_on_main_process(lambda: [hash_file(path) for path in files])
    if store:
        digests.append(store.fingerprint)
    return " ".join(digests)


def _check_has_images(split: Split) -> None:
    if split.store and not split.has_image.any():
        raise UserError(f"{split.origin}: none of its images is in {split.store.directory}")
