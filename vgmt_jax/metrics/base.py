"""The base class of all metrics, shipped or from a plugin."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from vgmt_jax.metrics.tokenization import ScoringTokenizer


class Metric:
    """A corpus score that is a function of the sum of per-sentence statistics.

    That is all that confidence intervals and the paired test need. For a mean of sentence scores,
    define only `score_sentence`:

        @register_metric("exact_match")
        class ExactMatch(Metric):
            def score_sentence(self, hypothesis, references):
                return 100.0 if hypothesis in references else 0.0

    For any other corpus score, such as BLEU, define `compute_statistics` and `compute_score`.

    Attributes:
        title: The heading in reports. A class that sets none is shown by its registered name.
        higher_is_better: False for an error rate.
        is_default: Whether it is computed without being requested by `--metrics`.
        tokenizer: The test set's tokenizer, which also holds the target language.
    """

    title: ClassVar[str] = ""
    higher_is_better: ClassVar[bool] = True
    is_default: ClassVar[bool] = True

    def __init__(self, tokenizer: ScoringTokenizer) -> None:
        self.tokenizer = tokenizer

    def score_sentence(self, hypothesis: str, references: Sequence[str]) -> float:
        """Scores one sentence. The corpus score is the mean over sentences.

        Args:
            hypothesis: The raw translation, which may be empty.
            references: Its raw references, one from each reference set.

        Returns:
            A finite score, by convention from 0 to 100.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define score_sentence, or compute_statistics and "
            "compute_score"
        )

    def prepare_references(self, references: Sequence[str]) -> Any:
        """Preprocesses one sentence's raw references, once for all systems that are compared."""
        return references

    def compute_statistics(self, hypothesis: str, references: Any) -> Sequence[float]:
        """Extracts the additive statistics of one sentence.

        Args:
            hypothesis: The raw translation, which may be empty.
            references: What `prepare_references` returned for this sentence.

        Returns:
            [num_statistics], the same number for every sentence. By default, (score, 1).
        """
        return self.score_sentence(hypothesis, references), 1

    def compute_score(self, totals: np.ndarray) -> np.ndarray:
        """Computes corpus scores from summed statistics, for many resampled corpora at once.

        Args:
            totals: [..., num_statistics], sums of `compute_statistics` over sentences.

        Returns:
            [...], the scores. By default, the first statistic divided by the second.
        """
        return totals[..., 0] / totals[..., 1]

    def get_signature(self, reference_count: int) -> str:
        """Returns the settings that reproduce the score, without spaces; empty if it has none."""
        return ""
