"""The record of a run that the report's tables and plots read."""

import dataclasses
from typing import NamedTuple

from vgmt_jax.analysis.records import Analysis, Findings
from vgmt_jax.evaluation.results import Results


class SplitText(NamedTuple):
    """The sentences of a split that a run translated and scored."""

    sources: list[str]
    references: list[str]
    translations: list[str]


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished work directory.

    Attributes:
        name: The directory's name, or its path if another run has that name.
        system: A description of its stages.
        languages: The source and target languages.
        seed_group: Equal for runs that differ only in their seed.
        is_degraded: Whether source words were masked in training and evaluation.
        steps: The training steps of all stages that translate.
        validation_bleu: Tokenized BLEU by step of the last stage.
        results: The contents of `results.json`.
        texts: The scored sentences, by split name.
        analysis: The analysis of the final model.
        pretrained_analysis: The analysis of the first stage's model, if that does not translate.
        training_loss: By step of the last stage; empty if its TensorBoard files are gone.
    """

    name: str
    system: str
    languages: tuple[str, str]
    seed_group: str
    is_degraded: bool
    steps: int
    validation_bleu: dict[int, float]
    results: Results
    texts: dict[str, SplitText]
    analysis: Analysis
    pretrained_analysis: Analysis | None
    training_loss: dict[int, float] = dataclasses.field(default_factory=dict)

    @property
    def findings(self) -> Findings:
        """The findings of the final model."""
        return self.analysis.findings

    def has_same_sentences(self, other: Run, split_name: str) -> bool:
        """Returns whether both runs translated the same sentences of a split."""
        if split_name not in self.texts or split_name not in other.texts:
            return False
        text, other_text = self.texts[split_name], other.texts[split_name]
        return text.sources == other_text.sources and text.references == other_text.references
