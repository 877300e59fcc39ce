"""A metric that is a mean of sentence scores."""

from collections.abc import Sequence

import vgmt_jax
from vgmt_jax.metrics.base import Metric


@vgmt_jax.register_metric("word_recall")
class WordRecall(Metric):
    """The percentage of a reference's distinct words that are in the hypothesis."""

    title = "Word recall"

    def score_sentence(self, hypothesis: str, references: Sequence[str]) -> float:
        hypothesis_words = set(hypothesis.lower().split())
        recalls = []
        for reference in references:
            reference_words = set(reference.lower().split())
            recalls.append(len(hypothesis_words & reference_words) / max(len(reference_words), 1))
        return 100 * max(recalls)
