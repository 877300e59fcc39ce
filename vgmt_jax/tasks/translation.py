"""Supervised translation, for any architecture that translates."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import ClassVar, override

from vgmt_jax.data.examples import Layout
from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.translator import Translator
from vgmt_jax.errors import UserError
from vgmt_jax.metrics.scores import Scorer
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.base import Model, TranslationModel
from vgmt_jax.objectives.corpus_statistics import compute_image_association
from vgmt_jax.objectives.image_dropout import ImageDropout
from vgmt_jax.objectives.source_masking import SourceMasker, SourceMaskingSettings
from vgmt_jax.objectives.subword_noise import SubwordSplitter
from vgmt_jax.objectives.translation import TranslationLoss
from vgmt_jax.registry import METRICS, register_task
from vgmt_jax.settings import Fraction
from vgmt_jax.tasks.base import StageSettings, Task, TrainingInputs
from vgmt_jax.training.selection import SelectionMetric
from vgmt_jax.training.updates import UpdateSpec

logger = logging.getLogger(__name__)

_VALIDATION_SCORES = ("bleu_tokenized", "bleu")  # always computed; the first is the default


class TranslationLossSettings(StageSettings, frozen=True):
    label_smoothing: Fraction = 0.0
    split_rate: Fraction = 0.0  # the probability that a token is written as two shorter ones
    source_masking: SourceMaskingSettings = SourceMaskingSettings()


class TranslationSettings(TranslationLossSettings, frozen=True):
    both_ways: bool = False  # each pair is also an example from its target to its source
    synthetic: bool = False  # adds monolingual text, as earlier stages' models translate it
    image_dropout: Fraction = 0.0  # the probability that an example is trained without its image
    blank_image_rate: Fraction = 0.0  # the probability that a remaining image is all zeros


class TranslationLossTask[S: TranslationLossSettings](Task[S]):
    """The base of tasks that minimize a translation loss and are validated by their scores."""

    model_type: ClassVar[type[Model]] = TranslationModel

    @property
    @override
    def layout(self) -> Layout:
        return "pair"

    def build_translation_loss(self, inputs: TrainingInputs) -> TranslationLoss:
        """Returns the token cross-entropy with the stage's label smoothing and augmentation."""
        splitter = None
        if self.settings.split_rate:
            splitter = SubwordSplitter(
                inputs.tokenizer.build_split_table(),
                self.settings.split_rate,
                inputs.model.spec.transformer.max_positions,
            )
        masker = self._build_source_masker(inputs)
        return TranslationLoss(inputs.model, self.settings.label_smoothing, splitter, masker)

    def _build_source_masker(self, inputs: TrainingInputs) -> SourceMasker | None:
        settings, tokenizer = self.settings.source_masking, inputs.tokenizer
        if not settings.word_rate:
            return None
        if inputs.store is None:
            message = "%s: source_masking masks no word, since architecture=%s takes no images"
            logger.warning(message, self.stage_name, self.settings.architecture)
            return None
        association = compute_image_association(inputs.examples, inputs.store, len(tokenizer))
        return SourceMasker.from_association(settings, tokenizer.build_word_table(), association)

    @override
    def list_selection_metrics(self) -> list[SelectionMetric]:
        names = dict.fromkeys([*_VALIDATION_SCORES, *METRICS.list_names()])
        scores = [SelectionMetric(name, METRICS.get(name).higher_is_better) for name in names]
        return [*scores, SelectionMetric("translation_loss", higher_is_better=False)]

    @override
    def compute_validation_metrics(self, model: TrainedModel, split: Split) -> dict[str, float]:
        translations = Translator(model).translate_split(split, warn=False)
        names = {*_VALIDATION_SCORES, self.selection_metric.name} & set(METRICS.list_names())
        return Scorer([split.target], self.languages[1]).compute_metrics(
            translations, sorted(names)
        )


@register_task("translation")
class TranslationTask[S: TranslationSettings](TranslationLossTask[S]):
    """Minimizes the translation loss, and any auxiliary losses that the model adds."""

    settings_type = TranslationSettings

    @property
    @override
    def layout(self) -> Layout:
        return "both_ways" if self.settings.both_ways else "pair"

    @property
    @override
    def uses_monolingual_text(self) -> bool:
        return self.settings.synthetic

    @override
    def build_translation_loss(self, inputs: TrainingInputs) -> TranslationLoss:
        loss = super().build_translation_loss(inputs)
        rates = self.settings.image_dropout, self.settings.blank_image_rate
        return dataclasses.replace(loss, image_dropout=ImageDropout(*rates)) if any(rates) else loss

    @override
    def build_update_specs(self, inputs: TrainingInputs) -> list[UpdateSpec]:
        optimizers = {inputs.list_inference_submodules(): self.settings.optimizer}
        return [UpdateSpec(self.build_translation_loss(inputs), optimizers)]

    @override
    def check_init(self, earlier_tasks: Sequence[Task], init_model: TrainedModel | None) -> None:
        """A model that was never trained in a direction would make meaningless synthetic pairs."""
        teachers = itertools.takewhile(
            lambda task: task.translates and task.languages == self.languages,
            reversed(earlier_tasks),
        )
        if self.settings.synthetic and not any(task.layout == "both_ways" for task in teachers):
            source, target = self.languages
            raise UserError(
                f"config.{self.stage_name}.synthetic: needs an earlier stage with both_ways; it "
                f"and each stage since must translate {source} to {target}"
            )

    @override
    def describe(self) -> str:
        words = [self.settings.architecture]
        if self.settings.both_ways:
            words.append("in both directions")
        if self.settings.synthetic:
            words.append("with synthetic pairs")
        return " ".join(words)
