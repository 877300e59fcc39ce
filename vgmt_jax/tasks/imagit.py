"""ImagiT's stages: the captioner, the generator on captions alone, and the joint objective."""

from collections.abc import Sequence
from typing import override

from vgmt_jax.data.examples import Layout
from vgmt_jax.data.splits import Split
from vgmt_jax.errors import UserError
from vgmt_jax.evaluation.imagination import evaluate_retrieval
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures.imagit import ImagiT
from vgmt_jax.objectives.imagit import (
    CaptioningLoss,
    DiscriminatorLoss,
    GeneratorLoss,
    ImagiTLossWeights,
)
from vgmt_jax.objectives.translation import TranslationLoss
from vgmt_jax.registry import register_task
from vgmt_jax.tasks.base import StageSettings, Task, TrainingInputs
from vgmt_jax.tasks.translation import TranslationLossSettings, TranslationLossTask
from vgmt_jax.training.optimizers import OptimizerSettings
from vgmt_jax.training.selection import SelectionMetric
from vgmt_jax.training.updates import UpdateSpec

_RECALL_METRICS = [SelectionMetric(f"r@{rank}", higher_is_better=True) for rank in (10, 5, 1)]


class ImaginationSettings(StageSettings, frozen=True):
    losses: ImagiTLossWeights = ImagiTLossWeights()
    generator_optimizer: OptimizerSettings = OptimizerSettings()
    discriminator_optimizer: OptimizerSettings = OptimizerSettings()


class ImagiTSettings(TranslationLossSettings, frozen=True):
    losses: ImagiTLossWeights = ImagiTLossWeights()
    generator_optimizer: OptimizerSettings = OptimizerSettings()
    discriminator_optimizer: OptimizerSettings = OptimizerSettings()


class _CaptionTask[S: StageSettings](Task[S]):
    """The base of the tasks that train on source-language captions and their images."""

    model_type = ImagiT
    trains_on_images = True
    trains_on_captions = True

    @property
    @override
    def layout(self) -> Layout:
        return "single"


@register_task("captioning")
class CaptioningTask(_CaptionTask[StageSettings]):
    """Trains the captioner on real images. Later stages keep it frozen."""

    @override
    def build_update_specs(self, inputs: TrainingInputs) -> list[UpdateSpec]:
        return [UpdateSpec(CaptioningLoss(inputs.model), {("captioner",): self.settings.optimizer})]

    @override
    def list_selection_metrics(self) -> list[SelectionMetric]:
        return [SelectionMetric("captioning_loss", higher_is_better=False)]


@register_task("imagination")
class ImaginationTask(_CaptionTask[ImaginationSettings]):
    """Trains the encoder and the generator on captions that have no translations."""

    settings_type = ImaginationSettings

    @override
    def build_update_specs(self, inputs: TrainingInputs) -> list[UpdateSpec]:
        translation_loss = TranslationLoss(inputs.model)
        return _build_gan_updates(self.settings, inputs, translation_loss, ("words", "encoder"))

    @override
    def list_selection_metrics(self) -> list[SelectionMetric]:
        return _RECALL_METRICS

    @override
    def compute_validation_metrics(self, model: TrainedModel, split: Split) -> dict[str, float]:
        return _compute_recall(model, split)

    @override
    def check_init(self, earlier_tasks: Sequence[Task], init_model: TrainedModel | None) -> None:
        _check_captioner(self, earlier_tasks, init_model)


@register_task("imagit")
class ImagiTTask(TranslationLossTask[ImagiTSettings]):
    """Trains translation and imagination jointly (equations 15 and 16)."""

    settings_type = ImagiTSettings
    model_type = ImagiT
    trains_on_images = True

    @override
    def build_update_specs(self, inputs: TrainingInputs) -> list[UpdateSpec]:
        submodules = tuple(
            name for name in inputs.list_inference_submodules() if name != "generator"
        )
        return _build_gan_updates(
            self.settings, inputs, self.build_translation_loss(inputs), submodules
        )

    @override
    def compute_validation_metrics(self, model: TrainedModel, split: Split) -> dict[str, float]:
        return super().compute_validation_metrics(model, split) | _compute_recall(model, split)

    @override
    def check_init(self, earlier_tasks: Sequence[Task], init_model: TrainedModel | None) -> None:
        _check_captioner(self, earlier_tasks, init_model)


def _build_gan_updates(
    settings: ImaginationSettings | ImagiTSettings,
    inputs: TrainingInputs,
    translation_loss: TranslationLoss,
    transformer_submodules: tuple[str, ...],
) -> list[UpdateSpec]:
    """Returns the discriminator's update, then that of the generator and the Transformer."""
    return [
        UpdateSpec(
            DiscriminatorLoss(inputs.model, settings.losses),
            {("discriminator",): settings.discriminator_optimizer},
        ),
        UpdateSpec(
            GeneratorLoss(inputs.model, settings.losses, translation_loss),
            {
                transformer_submodules: settings.optimizer,
                ("generator",): settings.generator_optimizer,
            },
        ),
    ]


def _compute_recall(model: TrainedModel, split: Split) -> dict[str, float]:
    """Returns the recall of image retrieval; nothing if the split has no images."""
    retrieval = evaluate_retrieval(model, split)
    if not retrieval:
        return {}
    return {
        name: value
        for name, value in retrieval.items()
        if name.startswith("r@") and isinstance(value, float)
    }


def _check_captioner(
    task: ImaginationTask | ImagiTTask,
    earlier_tasks: Sequence[Task],
    init_model: TrainedModel | None,
) -> None:
    """A frozen captioner with random weights would give the generator meaningless gradients."""
    is_loaded = init_model is not None and "captioner" in init_model.variables["params"]
    is_trained = any(isinstance(earlier, CaptioningTask) for earlier in earlier_tasks)
    if task.settings.losses.captioning and not (is_loaded or is_trained):
        raise UserError(
            f"config.{task.stage_name}.init: leads to no trained captioner; give the initial "
            "weights to config.captioner.init instead"
        )
