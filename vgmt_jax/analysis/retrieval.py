"""Image retrieval by imagined features (ImagiT, section 5.1), with examples."""

import msgspec

from vgmt_jax.analysis.inputs import AnalysisInputs, NotApplicableError
from vgmt_jax.analysis.result import Result
from vgmt_jax.evaluation.imagination import find_nearest_images
from vgmt_jax.evaluation.results import Recalls, RetrievalExample, SplitScores


class RetrievalResult(Result, frozen=True):
    """How often a sentence's imagined features retrieve its image, in percent.

    Attributes:
        num_images: The number of distinct images searched.
        chance: The expected recalls of a random ranking.
        examples: The nearest images of the first few sentences.
    """

    recall_at_1: float = msgspec.field(name="r@1")
    recall_at_5: float = msgspec.field(name="r@5")
    recall_at_10: float = msgspec.field(name="r@10")
    num_images: int = msgspec.field(name="pool")
    chance: Recalls
    examples: list[RetrievalExample]


def analyze_retrieval(inputs: AnalysisInputs, scores: SplitScores) -> RetrievalResult:
    """Adds examples to the recalls that evaluation put in `scores`."""
    if not inputs.model.imagines:
        raise NotApplicableError("the model generates no visual features")
    inputs.require_images()
    examples = find_nearest_images(inputs.trained, inputs.split)
    return msgspec.convert({**scores["retrieval"], "examples": examples}, RetrievalResult)
