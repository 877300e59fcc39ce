"""The types of evaluation results, which are plain dictionaries as `results.json` holds them."""

from typing import TypedDict

from vgmt_jax.metrics.results import MetricScores

# Recall at 1, 5 and 10, in percent.
Recalls = TypedDict("Recalls", {"r@1": float, "r@5": float, "r@10": float})


class Overlap(TypedDict):
    """How many lines of a split have their pair, source or target in the training data."""

    pairs: int
    sources: int
    targets: int


class RetrievalScores(Recalls):
    """How often a sentence's imagined features retrieve its image.

    Attributes:
        pool: The number of distinct images searched.
        chance: The expected recalls of a random ranking.
    """

    pool: int
    chance: Recalls


class RetrievalExample(TypedDict):
    """One sentence's retrieval: the name and rank of its image, and the nearest images' names."""

    source: str
    picture: str
    rank: int
    nearest: list[str]


class ImaginationScores(TypedDict):
    """Whether imagined features vary between sentences, and whether the decoder uses them.

    Attributes:
        variation: The percentage of their mean square that differs between sentences.
        bleu_tokenized_zeroed: BLEU with the imagined features set to zero.
        zeroed_difference: That score minus the normal one. Its interval and p-value follow.
    """

    variation: float
    bleu_tokenized_zeroed: float
    zeroed_difference: float
    zeroed_difference_ci95: list[float]
    zeroed_p_value: float


class ImageWordScores(TypedDict):
    """Accuracy on words that depend on the image, with the true images and with shuffled ones."""

    accuracy: float
    shuffled: float


class SplitScores(MetricScores, total=False):
    """One entry of `results.json`. Only `sentences` is always present.

    Attributes:
        sentences: The number of sentences scored.
        train_overlap: Present if any line of the split is in the training data.
        with_picture: How many of the sentences have an image, if a feature store was given.
        skipped: How many were left out for a missing image, if any.
        imagination: For a single model that imagines features.
        retrieval: Likewise, if the split has images.
        picture_words: For the built-in corpus.
        contrastive_accuracy: In the entry `commute`, in place of the text metrics.
    """

    sentences: int
    train_overlap: Overlap
    with_picture: int
    skipped: int
    imagination: ImaginationScores
    retrieval: RetrievalScores
    picture_words: ImageWordScores
    contrastive_accuracy: float


type Results = dict[str, SplitScores]  # by split name
