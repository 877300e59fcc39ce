"""The work directory and its `run.json`: which experiment it holds, and that one's progress."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from vgmt_jax import __version__, distributed, output_safety, runtime, storage
from vgmt_jax.errors import UserError
from vgmt_jax.experiment.config import flatten_config
from vgmt_jax.experiment.schema import Experiment, build_experiment
from vgmt_jax.registry import ARCHITECTURES, TASKS
from vgmt_jax.settings import parse_config
from vgmt_jax.tasks.base import StageSettings
from vgmt_jax.training.loop import StopReason

FORMAT_VERSION = 2

# The entries of a work directory, besides a model directory for each stage but the last.
RUN, RESULTS = "run.json", "results.json"
FINAL_MODEL, BUILT_IN_CORPUS = "model", "corpus"
TRANSLATIONS, REFERENCES, ANALYSES = "translations", "references", "analysis"
PREPARED, CHECKPOINTS, TENSORBOARD = "prepared", "checkpoints", "tensorboard"
RESERVED_NAMES = frozenset(
    {BUILT_IN_CORPUS, TRANSLATIONS, REFERENCES, ANALYSES, PREPARED, CHECKPOINTS, TENSORBOARD}
)

_PATH_KEYS = ("data.dir", "data.features", "degrade.masking", "degrade.entities", "degrade.words")
_RECORDED_LIBRARIES = ("jax", "flax", "optax", "sentencepiece", "sacrebleu")


class StageRecord(msgspec.Struct, kw_only=True):
    """One stage's entry in `run.json`."""

    started_from: str  # the checksum of its init model's weights; empty if it has none
    examples: int
    with_image: int = msgspec.field(name="with_picture")
    too_long: int  # the number of training examples left out for their length
    parameters: int
    schedule_steps: int
    steps: int = 0
    stop_reason: StopReason | None = msgspec.field(default=None, name="ending")  # None: running
    seconds: float = 0.0
    best_step: int = 0
    validations: dict[int, dict[str, float]] = {}  # the metrics, by step


class RunRecord(msgspec.Struct, kw_only=True):
    """The contents of `run.json`. Version 1 lacks `plugins` and `outputs`."""

    format_version: int = FORMAT_VERSION
    config: dict[str, Any]  # an `Experiment`, whose stages' types may need plugins
    environment: dict[str, str]
    plugins: dict[str, str] = {}  # by the name of the objective or architecture that needs one
    checksums: dict[str, str] = {}
    stages: dict[str, StageRecord] = {}
    outputs: list[str] = []  # the entries of the work directory that the run may replace

    def parse_experiment(self) -> Experiment:
        """Returns the recorded experiment. Raises UserError if it needs an unloaded plugin."""
        for stage in self.config["stages"].values():
            for registry, name in (
                (TASKS, stage["objective"]),
                (ARCHITECTURES, stage["architecture"]),
            ):
                registry.get(name, plugin=self.plugins.get(name, ""))
        return build_experiment(self.config)

    def parse_common_settings(self) -> Experiment:
        """Returns the recorded experiment without its tasks' own keys, which needs no plugin."""
        stages = {
            name: {key: stage[key] for key in stage.keys() & StageSettings.__struct_fields__}
            for name, stage in self.config["stages"].items()
        }
        return parse_config(self.config | {"stages": stages}, Experiment, RUN)


class Workdir:
    """A work directory that this process has locked. Get one from `open_workdir`."""

    def __init__(self, path: Path, record: RunRecord) -> None:
        self.path, self.record = path, record

    @property
    def has_started(self) -> bool:
        """Whether a stage has begun. Until then, another experiment may reuse the directory."""
        return bool(self.record.stages)

    def save(self) -> None:
        """Writes `run.json`."""
        distributed.run_on_main_process(lambda: storage.write_json(self.path / RUN, self.record))

    def claim_outputs(self, *names: str) -> None:
        """Reserves entries of the directory. Raises UserError if one holds the user's files."""
        new_names = [name for name in names if name not in self.record.outputs]

        def check_unused() -> None:
            for path in (self.path / name for name in new_names):
                if path.is_file() or (path.is_dir() and any(path.iterdir())):
                    raise UserError(
                        f"{path}: this run did not write it, and would replace it; move it, or "
                        "give another --workdir"
                    )

        self.record.outputs += new_names
        if not self.has_started:  # otherwise they are a version 1 run's, which has no list
            distributed.run_on_main_process(check_unused)
            self.save()

    def check_same_data(self, checksums: dict[str, str]) -> None:
        """Records the data's checksums. Raises UserError if a started run had others."""
        if self.has_started:
            _check_unchanged(self.path, self.record.checksums, checksums)
        self.record.checksums = checksums


def read_run_record(directory: Path) -> RunRecord:
    """Reads a work directory's `run.json`."""
    if not (directory / RUN).is_file():
        raise UserError(f"{directory}: not a work directory (no {RUN})")
    return storage.read_versioned(directory / RUN, RunRecord, FORMAT_VERSION)


@contextlib.contextmanager
def open_workdir(path: Path, experiment: Experiment) -> Iterator[Workdir]:
    """Creates or reopens the work directory of `experiment`, and locks it.

    Raises:
        UserError: The directory holds other files or another experiment, or is in use.
    """
    record = RunRecord(
        config=msgspec.to_builtins(experiment),
        environment=_describe_environment(),
        plugins=_list_plugins(experiment),
    )
    with contextlib.ExitStack() as stack:

        def lock_and_read() -> RunRecord | None:
            stack.enter_context(output_safety.lock_directory(path, RUN, "work directory"))
            return read_run_record(path) if (path / RUN).exists() else None

        previous = distributed.run_on_main_process(lock_and_read)
        if previous:
            record.outputs, record.stages = previous.outputs, previous.stages
        workdir = Workdir(path, record)
        if previous and workdir.has_started:
            previous_identity = get_identity(previous.parse_experiment())
            _check_unchanged(path, previous_identity, get_identity(experiment))
            record.checksums = previous.checksums
        else:
            workdir.save()
        yield workdir


def get_identity(experiment: Experiment) -> dict[str, Any]:
    """Returns the settings that a rerun must keep, by dotted key.

    Paths are left out, since checksums identify the data and the init model wherever they are.
    """
    values = msgspec.to_builtins(experiment)
    stages = values.pop("stages")
    del values["train"], values["scoring"]
    for stage in stages.values():
        if stage["init"] and stage["init"] not in stages:
            stage["init"] = "a model directory"
    settings = flatten_config({"stages": ",".join(stages)} | values | stages)
    return {
        key: value.lower() if key.endswith(("data.source", "data.target")) else value
        for key, value in settings.items()
        if not key.endswith(_PATH_KEYS)
    }


def _check_unchanged(path: Path, previous: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    changed = [key for key in {**previous, **current} if previous.get(key) != current.get(key)]
    if not changed:
        return
    if "stages" in changed:  # every key of an added or removed stage differs too
        changed = ["stages"]
    differences = "; ".join(
        f"{key} was {previous.get(key)!r}, now {current.get(key)!r}" for key in changed
    )
    raise UserError(f"{path}: holds another experiment ({differences}); give another --workdir")


def _list_plugins(experiment: Experiment) -> dict[str, str]:
    plugins = {}
    for stage in experiment.stages.values():
        for registry, name in ((TASKS, stage.objective), (ARCHITECTURES, stage.architecture)):
            if plugin := registry.get_plugin(name):
                plugins[name] = plugin
    return plugins


def _describe_environment() -> dict[str, str]:
    return {
        "vgmt_jax": __version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in _RECORDED_LIBRARIES},
        "devices": runtime.describe_devices(),
    }
