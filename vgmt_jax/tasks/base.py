"""The base class of tasks, and the settings that every stage has."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from vgmt_jax.data.examples import Examples, Layout
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.splits import MissingImages, Split
from vgmt_jax.errors import UserError
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures import get_architecture
from vgmt_jax.models.base import Model
from vgmt_jax.models.noise import DropoutRates
from vgmt_jax.settings import Count, Positive, Settings
from vgmt_jax.tokenization.tokenizer import Tokenizer
from vgmt_jax.training.optimizers import OptimizerSettings
from vgmt_jax.training.selection import SelectionMetric
from vgmt_jax.training.updates import UpdateSpec


class StageDataSettings(Settings, frozen=True):
    """Overrides of the experiment's `data` for one stage. An empty value overrides nothing."""

    dir: str = ""
    features: str = ""
    source: str = ""
    target: str = ""
    missing_images: Literal["", MissingImages] = ""


class StageSettings(Settings, frozen=True):
    """The config keys of every stage. A task's `settings_type` adds its own."""

    objective: str  # the name of a registered task
    architecture: str
    data: StageDataSettings = StageDataSettings()

    init: str = ""  # an earlier stage's name or a model directory; empty starts from scratch
    init_step: Count = 0  # the step of one of its snapshots; 0 takes its best weights
    copy_attention: bool = True  # initializes cross-attention from self-attention

    batch_size: Positive = 128  # examples, over all devices
    epochs: Positive = 1
    epoch_size: Count = 0  # examples in an epoch; 0 is the size of the training set
    image_repeats: Positive = 1  # the times that each example with an image is in the training set
    min_steps: Count = 0  # lengthens the schedule of a small corpus
    validations: Count = 0  # over the whole schedule; 0 is one per epoch
    patience: Count = 0  # stops after this many validations without improvement; 0 never stops
    validation_metric: str = ""  # selects the best weights; empty is the task's default
    snapshot_every: Count = 0  # keeps the weights of every n-th validation; 0 keeps none

    optimizer: OptimizerSettings = OptimizerSettings()
    dropout: DropoutRates = DropoutRates()


class TrainingInputs(NamedTuple):
    """What a task builds its updates from."""

    model: Any  # an instance of the task's `model_type`
    examples: Examples
    store: FeatureStore | None
    tokenizer: Tokenizer

    def list_inference_submodules(self) -> tuple[str, ...]:
        """Returns the names of the model's submodules, except its `training_only` ones."""
        names = self.model.get_variable_shapes()["params"]
        return tuple(name for name in names if name not in self.model.training_only)


class Task[S: StageSettings](abc.ABC):
    """What one stage trains. Register a subclass with `vgmt_jax.register_task`.

    Attributes:
        settings_type: The stage's config keys: `StageSettings` or a subclass.
        model_type: The base class of the architectures that the task can train.
        trains_on_images: Whether batches have regions even if the model takes none to translate.
        trains_on_captions: Whether the data is images with text in the source language alone.
        stage_name: The stage's key in the config.
        settings: The stage's settings.
        languages: The stage's source and target language.
    """

    settings_type: ClassVar[type[StageSettings]] = StageSettings
    model_type: ClassVar[type[Model]] = Model
    trains_on_images: ClassVar[bool] = False
    trains_on_captions: ClassVar[bool] = False

    def __init__(self, stage_name: str, settings: S, languages: tuple[str, str]) -> None:
        """Raises UserError if `settings` name an architecture or a metric that does not fit."""
        self.stage_name, self.settings, self.languages = stage_name, settings, languages
        if not issubclass(get_architecture(settings.architecture), self.model_type):
            raise UserError(
                f"config.{stage_name}: objective={settings.objective} cannot train "
                f"architecture={settings.architecture}"
            )
        metrics = {metric.name: metric for metric in self.list_selection_metrics()}
        metric_name = settings.validation_metric or next(iter(metrics))
        if metric_name not in metrics:
            raise UserError(
                f"config.{stage_name}.validation_metric={metric_name} must be one of "
                f"{', '.join(metrics)}"
            )
        self.selection_metric = metrics[metric_name]

    @property
    @abc.abstractmethod
    def layout(self) -> Layout:
        """How the sentences of a training pair become examples."""

    @property
    def translates(self) -> bool:
        """Whether the stage's model can translate, and is scored on the test sets."""
        return self.layout in ("pair", "both_ways")

    @property
    def uses_monolingual_text(self) -> bool:
        """Whether the stage adds pairs that earlier stages' models make from monolingual text."""
        return False

    @abc.abstractmethod
    def build_update_specs(self, inputs: TrainingInputs) -> list[UpdateSpec]:
        """Returns the updates that a step applies, in order. Validation uses the last objective."""

    @abc.abstractmethod
    def list_selection_metrics(self) -> list[SelectionMetric]:
        """Returns the values that `validation_metric` may name. The first is the default."""

    def compute_validation_metrics(self, model: TrainedModel, split: Split) -> dict[str, float]:
        """Returns the validation metrics that the last objective does not compute itself."""
        return {}

    def check_init(  # noqa: B027
        self, earlier_tasks: Sequence[Task], init_model: TrainedModel | None
    ) -> None:
        """Raises UserError if the stage cannot start from what precedes it.

        Args:
            earlier_tasks: The tasks of the stages that run before this one, in order.
            init_model: The model that the experiment's first stage starts from, if any.
        """

    def check_store(self, store: FeatureStore) -> None:  # noqa: B027
        """Raises UserError if the task cannot train on the features of `store`."""

    def describe(self) -> str:
        """Returns a few words that name the stage in a report."""
        return self.settings.objective
