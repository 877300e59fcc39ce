"""Loads the splits and contrastive pairs that a model is evaluated on."""

import dataclasses
from collections.abc import Sequence

from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.mentions import Degradation, degrade_split
from vgmt_jax.data.splits import MissingImages, Split
from vgmt_jax.evaluation.contrastive import read_contrastive_pairs
from vgmt_jax.metrics.settings import ScoringSettings
from vgmt_jax.paths import as_path

CONTRASTIVE_SPLIT_NAME = "commute"  # the contrastive pairs' key in the results


@dataclasses.dataclass(frozen=True)
class EvaluationData:
    """All that `evaluate_all` scores.

    Attributes:
        splits: The splits to translate, by name.
        contrastive_pairs: The same sources with correct and with incorrect translations, if any.
    """

    splits: dict[str, Split]
    contrastive_pairs: tuple[Split, Split] | None = None

    def get_held_out_splits(self) -> dict[str, Split]:
        """Returns what `count_overlap` should check, by its name in the results."""
        held_out = dict(self.splits)
        if self.contrastive_pairs is not None:
            held_out[CONTRASTIVE_SPLIT_NAME] = self.contrastive_pairs[0]
        return held_out


def load_evaluation_data(
    corpus: Corpus,
    split_names: Sequence[str] | None,
    *,
    store: FeatureStore | None,
    missing_images: MissingImages,
    sees_images: bool,
    scoring: ScoringSettings,
    degradation: Degradation | None = None,
) -> EvaluationData:
    """Reads and checks everything that an evaluation needs, so that bad input fails early.

    Args:
        corpus: A corpus in the model's source and target languages.
        split_names: The splits to read; None for all test sets, of which there may be none.
        store: The images' features, if any.
        missing_images: What to do with a sentence whose image is not in `store`.
        sees_images: Whether the model takes images to translate. If not, it is scored on every
            sentence whatever `missing_images` says, and `store` serves only for retrieval.
        scoring: The optional metrics, which name the directory of contrastive pairs.
        degradation: The source words to mask in the splits, if any.
    """
    scoring.check()
    if not sees_images:
        missing_images = "text_only"
    if split_names is None:
        split_names = corpus.list_test_names()
    splits = {name: corpus.read(name, store, missing_images) for name in split_names}
    if degradation is not None:
        splits = {name: degrade_split(split, degradation) for name, split in splits.items()}
    if not scoring.commute:
        return EvaluationData(splits)
    source, target = corpus.languages
    contrastive_pairs = read_contrastive_pairs(
        as_path(scoring.commute), source, target, store if sees_images else None, missing_images
    )
    return EvaluationData(splits, contrastive_pairs)
