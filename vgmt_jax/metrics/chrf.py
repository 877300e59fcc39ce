"""The character n-gram F-scores chrF and chrF++."""

from typing import ClassVar, override

import numpy as np
import sacrebleu

from vgmt_jax.metrics.sacrebleu_adapter import SacreBleuMetric
from vgmt_jax.metrics.tokenization import ScoringTokenizer
from vgmt_jax.registry import register_metric


@register_metric("chrf")
class Chrf(SacreBleuMetric):
    """chrF2 (Popović 2015) on raw text."""

    title = "chrF"
    signature_prefix = "chrF2"
    word_order: ClassVar[int] = 0

    def __init__(self, tokenizer: ScoringTokenizer) -> None:
        super().__init__(tokenizer)
        self.backend = sacrebleu.CHRF(word_order=self.word_order)

    @override
    def compute_score(self, totals: np.ndarray) -> np.ndarray:
        # Each is [..., num_orders]. An order that is missing on either side has no matches.
        hypothesis_counts, reference_counts, matches = (totals[..., i::3] for i in range(3))
        order_count = np.maximum(((hypothesis_counts > 0) & (reference_counts > 0)).sum(axis=-1), 1)
        precision = (matches / np.maximum(hypothesis_counts, 1)).sum(axis=-1) / order_count
        recall = (matches / np.maximum(reference_counts, 1)).sum(axis=-1) / order_count
        weight = self.backend.beta**2
        denominator = np.where(recall > 0, weight * precision + recall, 1)
        return 100 * (1 + weight) * precision * recall / denominator


@register_metric("chrf++")
class ChrfPlusPlus(Chrf):
    """chrF++ (Popović 2017), which adds word unigrams and bigrams."""

    title = "chrF++"
    is_default = False
    signature_prefix = "chrF2++"
    word_order = 2
