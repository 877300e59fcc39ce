"""An experiment as typed records. A config's keys are these fields, and its stages' names."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from vgmt_jax.data.mentions import Degradation
from vgmt_jax.data.splits import MissingImages
from vgmt_jax.metrics.settings import ScoringSettings
from vgmt_jax.models.spec import Options, TransformerSettings
from vgmt_jax.registry import ARCHITECTURES, TASKS
from vgmt_jax.settings import Count, Positive, SearchSettings, Settings, Weight, parse_config
from vgmt_jax.tasks.base import StageSettings, Task
from vgmt_jax.training.step import ComputeConfig


class DataSettings(Settings, frozen=True):
    dir: str = ""  # a corpus directory; empty is the built-in corpus
    features: str = ""  # a feature store
    source: str = "en"
    target: str = "de"
    missing_images: MissingImages = "error"
    max_length: Positive = 100  # a training pair with more tokens on either side is left out
    vocabulary_size: Count = 0  # 0 follows the corpus's size
    degrade: Degradation = Degradation()


class TrainSettings(ComputeConfig, frozen=True):
    """The settings that a rerun may change, as it may change the devices."""

    max_steps: Count = 0  # stops each stage at this step; 0 is no limit
    log_every: Positive = 50
    checkpoint_minutes: Weight = 5.0
    score_tests: bool = True
    profile_steps: Count = 0  # traces this many steps of each stage, for TensorBoard or Perfetto


class Experiment(Settings, frozen=True):
    stages: dict[str, StageSettings]  # in order; each is of its task's `settings_type`
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0
    data: DataSettings = DataSettings()
    model: TransformerSettings = TransformerSettings()
    options: dict[str, Options] = {}  # by architecture
    search: SearchSettings = SearchSettings()
    scoring: ScoringSettings = ScoringSettings()
    train: TrainSettings = TrainSettings()

    def get_stage_data(self, stage_name: str) -> DataSettings:
        """Returns `data` with the stage's overrides, and the languages in lowercase."""
        overrides = msgspec.structs.asdict(self.stages[stage_name].data)
        data = msgspec.structs.replace(
            self.data, **{key: value for key, value in overrides.items() if value}
        )
        return msgspec.structs.replace(data, source=data.source.lower(), target=data.target.lower())

    def build_task(self, stage_name: str) -> Task:
        """Returns the task that the stage's `objective` names."""
        settings, data = self.stages[stage_name], self.get_stage_data(stage_name)
        return TASKS.get(settings.objective)(stage_name, settings, (data.source, data.target))


def build_experiment(values: Mapping[str, Any]) -> Experiment:
    """Validates nested dictionaries, such as the `config` of `run.json`, and fills in defaults.

    Args:
        values: The fields of `Experiment`, with `stages` mapping each name to that stage's keys.

    Returns:
        An experiment that has the `options` of exactly its stages' architectures.
    """
    stages = {name: _parse_stage(name, stage) for name, stage in values["stages"].items()}
    experiment = parse_config({**values, "stages": {}}, Experiment, "config")
    options = {}
    for name in sorted({stage.architecture for stage in stages.values()}):
        if options_type := ARCHITECTURES.get(name).options_type:
            given = experiment.options.get(name, {})
            parsed = parse_config(given, options_type, f"config.options.{name}")
            options[name] = msgspec.to_builtins(parsed)
    return msgspec.structs.replace(experiment, stages=stages, options=options)


def _parse_stage(name: str, values: Mapping[str, Any]) -> StageSettings:
    """Drops the keys of other tasks, which remain after a change of `objective`."""
    settings_type = TASKS.get(values.get("objective", "")).settings_type
    other_keys = {
        key
        for task in TASKS.list_names()
        for key in TASKS.get(task).settings_type.__struct_fields__
    } - set(settings_type.__struct_fields__)
    kept = {key: value for key, value in values.items() if key not in other_keys}
    return parse_config(kept, settings_type, f"config.{name}")
