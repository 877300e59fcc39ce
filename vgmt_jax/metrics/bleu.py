"""The three variants of BLEU that papers on multimodal translation report."""

import importlib.metadata
from typing import override

import numpy as np
import sacrebleu

from vgmt_jax.metrics.sacrebleu_adapter import SacreBleuMetric
from vgmt_jax.metrics.tokenization import ScoringTokenizer
from vgmt_jax.registry import register_metric
from vgmt_jax.tokenization.moses import strip_accents


@register_metric("bleu")
class Bleu(SacreBleuMetric):
    """BLEU (Papineni et al. 2002) on raw text, with sacreBLEU's exponential smoothing."""

    title = "sacreBLEU"
    signature_prefix = "BLEU"

    def __init__(self, tokenizer: ScoringTokenizer) -> None:
        super().__init__(tokenizer)
        self.backend = sacrebleu.BLEU(tokenize=tokenizer.sacrebleu_name)

    @override
    def compute_score(self, totals: np.ndarray) -> np.ndarray:
        hypothesis_length, reference_length = totals[..., 0], totals[..., 1]
        matches, counts = np.split(totals[..., 2:], 2, axis=-1)  # each [..., num_orders]
        smoothed = np.where(matches > 0, matches, 0.5 ** np.cumsum(matches == 0, axis=-1))
        log_precision = np.log(smoothed / np.maximum(counts, 1)).mean(axis=-1)
        log_brevity_penalty = np.minimum(1 - reference_length / np.maximum(hypothesis_length, 1), 0)
        is_defined = matches.any(axis=-1) & counts.all(axis=-1)
        return np.where(is_defined, 100 * np.exp(log_precision + log_brevity_penalty), 0.0)


@register_metric("bleu_tokenized")
class TokenizedBleu(Bleu):
    """BLEU on lowercase Moses tokens, the convention of multimodal translation."""

    title = "BLEU, tokenized"
    signature_prefix = "bleu_tokenized"

    @override
    def preprocess(self, sentence: str) -> str:
        return self.tokenizer.tokenize(sentence)

    @override
    def get_signature(self, reference_count: int) -> str:
        return (
            f"{self.signature_prefix}|nrefs:{reference_count}|case:lc|tok:{self.tokenizer.name}"
            f"|sacremoses:{importlib.metadata.version('sacremoses')}"
        )


@register_metric("bleu_unaccented")
class UnaccentedBleu(TokenizedBleu):
    """`TokenizedBleu` without accents, the convention of the VTLM paper."""

    title = "BLEU, unaccented"
    signature_prefix = "bleu_unaccented"

    @override
    def preprocess(self, sentence: str) -> str:
        return strip_accents(super().preprocess(sentence))
