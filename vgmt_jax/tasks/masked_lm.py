"""Masked language modeling: of a sentence (MLM), a pair (TLM), or a pair and its image (vTLM)."""

from typing import override

from vgmt_jax.data.examples import Layout
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.errors import UserError
from vgmt_jax.models.architectures.masked_lm import MaskedLanguageModel
from vgmt_jax.objectives.feature_regression import FeatureRegression
from vgmt_jax.objectives.masked_lm import MaskedLMLoss
from vgmt_jax.objectives.masking import MaskingSettings
from vgmt_jax.objectives.object_tokens import find_object_tokens
from vgmt_jax.registry import register_task
from vgmt_jax.tasks.base import StageSettings, Task, TrainingInputs
from vgmt_jax.training.selection import SelectionMetric
from vgmt_jax.training.updates import UpdateSpec


class MaskedLMSettings(StageSettings, frozen=True):
    masking: MaskingSettings = MaskingSettings()


@register_task("tlm")
class TLMTask(Task[MaskedLMSettings]):
    """Translation language modeling: predicts the masked tokens of a concatenated pair."""

    settings_type = MaskedLMSettings
    model_type = MaskedLanguageModel

    @property
    @override
    def layout(self) -> Layout:
        return "joined"

    @override
    def build_update_specs(self, inputs: TrainingInputs) -> list[UpdateSpec]:
        masking, object_tokens = self.settings.masking, None
        if inputs.store and masking.object_preference > 1:
            object_tokens = find_object_tokens(inputs.examples, inputs.store, len(inputs.tokenizer))
        regression = None
        if inputs.store and (masking.regress_features or not inputs.store.spec.labels):
            regression = FeatureRegression.fit(inputs.examples, inputs.store)
        loss = MaskedLMLoss(inputs.model, masking, object_tokens, regression)
        return [UpdateSpec(loss, {inputs.list_inference_submodules(): self.settings.optimizer})]

    @override
    def list_selection_metrics(self) -> list[SelectionMetric]:
        return [
            SelectionMetric("word_accuracy", higher_is_better=True),
            SelectionMetric("word_loss", higher_is_better=False),
        ]


@register_task("mlm")
class MLMTask(TLMTask):
    """Predicts the masked tokens of single sentences in either language."""

    @property
    @override
    def layout(self) -> Layout:
        return "single"


@register_task("vtlm")
class VTLMTask(TLMTask):
    """Visual TLM: also takes the image's regions, and predicts masked ones' labels or features."""

    trains_on_images = True

    @override
    def check_store(self, store: FeatureStore) -> None:
        if self.settings.masking.object_preference > 1 and not store.spec.labels:
            raise UserError(
                f"{store.directory}: its regions have no labels for vTLM to prefer; "
                f"set --config.{self.stage_name}.masking.object_preference=1"
            )
