"""Reads and checks all that an experiment needs, so that a mistake stops it before training."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from vgmt_jax import distributed
from vgmt_jax.data.examples import NUM_EOS_TOKENS, Examples, Layout, check_lengths, make_examples
from vgmt_jax.data.feature_store import FeatureSpec
from vgmt_jax.decoding.segments import split_into_segments
from vgmt_jax.errors import UserError
from vgmt_jax.experiment import example_cache
from vgmt_jax.experiment import workdir as entries
from vgmt_jax.experiment.checksums import compute_checksums
from vgmt_jax.experiment.example_cache import EncodedCorpus
from vgmt_jax.experiment.schema import Experiment
from vgmt_jax.experiment.stage_data import StageData, StageDataReader
from vgmt_jax.experiment.workdir import Workdir
from vgmt_jax.model_io import TOKENIZERS, ModelMetadata, TrainedModel
from vgmt_jax.models.architectures import get_architecture
from vgmt_jax.models.spec import IMAGE_LANGUAGE, ModelSpec
from vgmt_jax.paths import as_path
from vgmt_jax.storage import write_atomically
from vgmt_jax.tasks.base import Task
from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer
from vgmt_jax.tokenization.sentences import estimate_max_sentences
from vgmt_jax.tokenization.tokenizer import Tokenizer

_MAX_TOO_LONG_FRACTION = 0.1
_TOKENIZER_FILE = TOKENIZERS["sentencepiece"].file


@dataclasses.dataclass(frozen=True)
class Stage:
    """A stage that is ready to run."""

    task: Task
    data: StageData
    metadata: ModelMetadata
    tokenizer: Tokenizer
    train: EncodedCorpus
    val: Examples
    directory: Path  # of its model
    init_directory: Path | None  # of the model that it starts from

    @property
    def name(self) -> str:
        return self.task.stage_name

    @property
    def is_final(self) -> bool:
        """Whether its model is the run's translator."""
        return self.directory.name == entries.FINAL_MODEL


def prepare_stages(experiment: Experiment, workdir: Workdir) -> list[Stage]:
    """Checks the settings and the data, learns the tokenizer, and encodes each stage's text."""
    tasks = [experiment.build_task(name) for name in experiment.stages]
    init_model = _load_init_model(tasks[0], experiment)
    _check_settings(experiment)
    for index, task in enumerate(tasks):
        task.check_init(tasks[:index], init_model)

    init_features = init_model.metadata.model.features if init_model else None
    reader = StageDataReader(experiment, workdir.path, init_features)
    stage_data = {
        task.stage_name: reader.read(
            task, with_tests=task is tasks[-1] and experiment.train.score_tests
        )
        for task in tasks
    }
    languages = _get_languages(tasks, init_model)

    workdir.claim_outputs(entries.PREPARED, _TOKENIZER_FILE)
    if not workdir.has_started and distributed.is_main_process():
        for name in stage_data:  # an attempt with other settings may have encoded them
            example_cache.invalidate(workdir.path / entries.PREPARED / name)
    workdir.check_same_data(
        distributed.run_on_main_process(lambda: compute_checksums(stage_data, init_model, workdir))
    )
    if init_model:
        tokenizer = init_model.tokenizer
    else:
        tokenizer = _load_or_learn_tokenizer(stage_data.values(), experiment, workdir)

    stages = []
    init_directory = as_path(tasks[0].settings.init) if init_model else None
    for task in tasks:
        data = stage_data[task.stage_name]
        train = _encode_train_split(task, data, tokenizer, languages, experiment, workdir)
        metadata = ModelMetadata(
            source=task.languages[0],
            target=task.languages[1],
            search=experiment.search,
            model=_build_model_spec(
                task, data, experiment, len(tokenizer), languages, reader.feature_spec
            ),
            tokenizer=init_model.metadata.tokenizer if init_model else "sentencepiece",
            dropout=task.settings.dropout,
            max_sentences=train.max_sentences,
        )
        val = _encode_val_split(task, data, tokenizer, metadata)
        is_final = task is tasks[-1] and task.translates
        directory = workdir.path / (entries.FINAL_MODEL if is_final else task.stage_name)
        stages.append(Stage(task, data, metadata, tokenizer, train, val, directory, init_directory))
        init_directory = directory

    workdir.claim_outputs(
        *(stage.directory.name for stage in stages),
        *(entries.CHECKPOINTS, entries.TENSORBOARD),
        *(entries.RESULTS, entries.TRANSLATIONS, entries.REFERENCES),
    )
    return stages


def _load_init_model(first_task: Task, experiment: Experiment) -> TrainedModel | None:
    """Returns the model that the first stage starts from, which must have the config's sizes."""
    settings = first_task.settings
    if not settings.init:
        return None
    model = TrainedModel.load(as_path(settings.init), settings.init_step)
    init_sizes = msgspec.structs.asdict(model.metadata.model.transformer)
    sizes = msgspec.structs.asdict(experiment.model)
    keys = [key for key in sizes if sizes[key] != init_sizes[key] and key != "share_embeddings"]
    if keys:
        key, flags = keys[0], " ".join(f"--config.model.{key}={init_sizes[key]}" for key in keys)
        raise UserError(
            f"{settings.init}: model.{key} is {init_sizes[key]} in the init model but "
            f"{sizes[key]} in the config; add {flags}"
        )
    return model


def _check_settings(experiment: Experiment) -> None:
    max_length, max_positions = experiment.data.max_length, experiment.model.max_positions
    if max_length + NUM_EOS_TOKENS > max_positions:
        raise UserError(
            f"config.data.max_length={max_length} must be at least {NUM_EOS_TOKENS} below "
            f"model.max_positions={max_positions}"
        )
    for name in experiment.stages.keys() & entries.RESERVED_NAMES:
        raise UserError(f"config.{name}: the work directory reserves this name; rename the stage")
    experiment.scoring.check()


def _get_languages(tasks: Sequence[Task], init_model: TrainedModel | None) -> tuple[str, ...]:
    """Returns the languages of the language embedding, which all stages share."""
    used = {language for task in tasks for language in task.languages}
    if init_model is None:
        return tuple(sorted({*used, IMAGE_LANGUAGE}))
    known = init_model.metadata.model.languages
    if unknown := sorted(used - set(known)):
        raise UserError(
            f"the init model has the languages {', '.join(known)}, but not {', '.join(unknown)}"
        )
    return known


def _load_or_learn_tokenizer(
    stage_data: Iterable[StageData], experiment: Experiment, workdir: Workdir
) -> Tokenizer:
    """The tokenizer is learned once, from the training text of all stages."""
    path = workdir.path / _TOKENIZER_FILE

    def learn() -> None:
        # Of several reads of one file, the longest is kept: a stage may skip some of its lines.
        splits = sorted((data.read_train() for data in stage_data), key=len)
        texts = {
            (split.origin, language): lines
            for split in splits
            for language, lines in split.text.items()
        }
        sentences = [sentence for lines in texts.values() for sentence in lines]
        tokenizer = SentencePieceTokenizer.learn(sentences, experiment.data.vocabulary_size)
        write_atomically(path, tokenizer.serialized)

    if not workdir.has_started:
        distributed.run_on_main_process(learn)
    return SentencePieceTokenizer.load(path)


def _build_model_spec(
    task: Task,
    data: StageData,
    experiment: Experiment,
    vocabulary_size: int,
    languages: tuple[str, ...],
    feature_spec: FeatureSpec | None,
) -> ModelSpec:
    architecture = task.settings.architecture
    needs_features = data.store is not None or get_architecture(architecture).imagines
    if needs_features and feature_spec is None:
        raise UserError(f"config.{task.stage_name}: {architecture} must first train on images")
    return ModelSpec(
        architecture,
        experiment.model,
        vocabulary_size,
        languages,
        feature_spec if needs_features else None,
        experiment.options.get(architecture, {}),
    )


def _encode_train_split(
    task: Task,
    data: StageData,
    tokenizer: Tokenizer,
    languages: tuple[str, ...],
    experiment: Experiment,
    workdir: Workdir,
) -> EncodedCorpus:
    """Returns the training examples, from the work directory's cache if that is current."""
    max_length = experiment.data.max_length

    def encode() -> EncodedCorpus:
        split = data.read_train()
        examples, num_too_long = make_examples(split, task.layout, tokenizer, languages, max_length)
        total = len(examples) + num_too_long
        # A run that has started resumes with whatever fraction it left out.
        if num_too_long > _MAX_TOO_LONG_FRACTION * total and not workdir.has_started:
            raise UserError(
                f"{split.origin}: {num_too_long:,} of {total:,} examples have more than "
                f"data.max_length={max_length} tokens, and at most {_MAX_TOO_LONG_FRACTION:.0%} "
                "may be left out; raise --config.data.max_length (and model.max_positions), or "
                "split the lines"
            )
        max_sentences = estimate_max_sentences(split.source, task.languages[0])
        return EncodedCorpus(examples, num_too_long, max_sentences)

    cache_path = workdir.path / entries.PREPARED / task.stage_name
    return example_cache.load_or_encode(cache_path, data.fingerprint, encode)


def _encode_val_split(
    task: Task, data: StageData, tokenizer: Tokenizer, metadata: ModelMetadata
) -> Examples:
    """Returns the validation examples, after checking that they and the test sets fit the model."""
    max_positions = metadata.model.transformer.max_positions
    test_splits = data.tests.splits.values() if data.tests else ()
    test_inputs = [split_into_segments(split, metadata.max_sentences)[0] for split in test_splits]
    for split in (data.val, *test_inputs):
        for side in range(len(split.text)):
            check_lengths(
                split.encode(tokenizer, side), max_positions, split.origin, split.line_numbers
            )
    layout: Layout = "pair" if task.translates else task.layout  # validation is in one direction
    examples, _ = make_examples(
        data.val, layout, tokenizer, metadata.model.languages, max_positions
    )
    return examples
