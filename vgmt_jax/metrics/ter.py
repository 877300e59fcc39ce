"""Translation edit rate."""

from typing import override

import numpy as np
import sacrebleu

from vgmt_jax.metrics.sacrebleu_adapter import SacreBleuMetric
from vgmt_jax.metrics.tokenization import ScoringTokenizer
from vgmt_jax.registry import register_metric


@register_metric("ter")
class Ter(SacreBleuMetric):
    """TER (Snover et al. 2006) with sacreBLEU's defaults: edits per 100 reference words.

    In a script without word spaces, each character counts as a word. Otherwise a sentence would be
    one word, and any error would cost 100.
    """

    title = "TER"
    higher_is_better = False
    is_default = False
    signature_prefix = "TER"

    def __init__(self, tokenizer: ScoringTokenizer) -> None:
        super().__init__(tokenizer)
        self.backend = sacrebleu.TER()

    @override
    def preprocess(self, sentence: str) -> str:
        return super().preprocess(self.tokenizer.split_characters(sentence))

    @override
    def compute_score(self, totals: np.ndarray) -> np.ndarray:
        edit_count, reference_length = totals[..., 0], totals[..., 1]
        has_reference = reference_length > 0
        edit_rate = edit_count / np.where(has_reference, reference_length, 1)
        return 100 * np.where(has_reference, edit_rate, edit_count > 0)

    @override
    def get_signature(self, reference_count: int) -> str:
        signature = super().get_signature(reference_count)
        return f"{signature}|split:char" if self.tokenizer.is_character_level else signature
