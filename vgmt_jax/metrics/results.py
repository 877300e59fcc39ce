"""The types of the scores of a text, which are plain dictionaries as JSON holds them."""

from typing import NotRequired, TypedDict


class MeteorScores(TypedDict, total=False):
    """METEOR and its matcher modules; empty if Java or the jar is missing."""

    meteor: float
    meteor_modules: str


class LexicalScores(TypedDict, total=False):
    """Lexical translation accuracy and its number of ambiguous words; empty without a file."""

    mlt_accuracy: float
    mlt_words: int


class MetricScores(MeteorScores, LexicalScores, total=False):
    """The scores of a system's translations. A plugin's metric adds a float under its name.

    Attributes:
        ci95: Half the width of the 95% bootstrap interval, for each computed metric.
        signature: The settings that reproduce the scores.
    """

    bleu: float
    chrf: float
    bleu_tokenized: float
    bleu_unaccented: float
    ter: float
    ci95: dict[str, float]
    signature: str


class TextScores(MetricScores):
    """What `vgmt score --json` prints.

    Attributes:
        sentences: The number of sentences scored.
        baseline: For each metric, the baseline's score, `<metric>_difference`,
            `<metric>_difference_ci95` and `<metric>_p_value`.
    """

    sentences: int
    baseline: NotRequired[dict[str, float | list[float]]]
