"""The base class of the metrics whose sentence statistics come from sacreBLEU."""

from collections.abc import Sequence
from typing import Any, ClassVar, override

from vgmt_jax.metrics.base import Metric


class SacreBleuMetric(Metric):
    """Extracts statistics with sacreBLEU's private methods, since it has no public API for them.

    A subclass sets `backend`, and vectorizes `compute_score`, which resampling calls on thousands
    of totals.
    """

    signature_prefix: ClassVar[str]
    backend: Any

    def preprocess(self, sentence: str) -> str:
        """Converts a raw hypothesis or reference to the text that is compared."""
        return self.backend._preprocess_segment(sentence)

    @override
    def prepare_references(self, references: Sequence[str]) -> Any:
        preprocessed = [self.preprocess(reference) for reference in references]
        return self.backend._extract_reference_info(preprocessed)

    @override
    def compute_statistics(self, hypothesis: str, references: Any) -> Sequence[float]:
        return self.backend._compute_segment_statistics(self.preprocess(hypothesis), references)

    @override
    def get_signature(self, reference_count: int) -> str:
        self.backend.num_refs = reference_count
        return f"{self.signature_prefix}|{self.backend.get_signature()}"
