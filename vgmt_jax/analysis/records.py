"""The record that `analysis/*.json` holds."""

from typing import TYPE_CHECKING, Any

import msgspec

from vgmt_jax.analysis.decoder_attention import DecoderAttention
from vgmt_jax.analysis.degradation import DegradationResult
from vgmt_jax.analysis.probes import ProbesResult
from vgmt_jax.analysis.request import AnalysisRequest
from vgmt_jax.analysis.result import Result
from vgmt_jax.analysis.retrieval import RetrievalResult
from vgmt_jax.analysis.word_attention import WordAttention
from vgmt_jax.analysis.wrong_image import WrongImageResult
from vgmt_jax.evaluation.results import Overlap, SplitScores
from vgmt_jax.settings import Settings

FORMAT_VERSION = 3  # each earlier version has a subset of the fields; see `migration`

if TYPE_CHECKING:
    StoredScores = SplitScores
else:  # decoding as `SplitScores` would drop the keys of plugins' metrics
    StoredScores = dict[str, Any]


class Findings(Result, frozen=True):
    """The result of each analysis; None or empty for one that did not run.

    Attributes:
        scores: The analyzed split's scores, as in `results.json`.
        contrastive: The scores of the contrastive pairs.
        entities: By the percentage of entities masked, such as `15%`.
        train_overlap: By split name, for each split with lines in the training data.
    """

    scores: StoredScores | None = None
    contrastive: StoredScores | None = None
    colors: DegradationResult | None = msgspec.field(default=None, name="colours")
    entities: dict[str, DegradationResult] = {}
    retrieval: RetrievalResult | None = None
    decoder_attention: DecoderAttention | None = None
    wrong_image: WrongImageResult | None = msgspec.field(default=None, name="wrong_picture")
    probes: ProbesResult | None = None
    word_attention: WordAttention | None = None
    train_overlap: dict[str, Overlap] = {}


class Analysis(Settings, frozen=True, kw_only=True):
    """All analyses of one model on one split.

    Attributes:
        weights_checksum: Identifies the weights that were analyzed.
        verdict: Completes the sentence "This model ...".
        reason: The values on which the verdict rests.
        not_run: Why each remaining analysis did not run, by its stored key.
    """

    format_version: int = FORMAT_VERSION
    weights_checksum: str = msgspec.field(name="weights")
    request: AnalysisRequest
    split: str
    verdict: str
    reason: str
    findings: Findings
    not_run: dict[str, str]

    def get_not_run_reasons(self) -> dict[str, str]:
        """Returns `not_run` by the attribute names of `Findings`, in place of their stored keys."""
        names = {field.encode_name: field.name for field in msgspec.structs.fields(Findings)}
        return {names.get(key, key): reason for key, reason in self.not_run.items()}
