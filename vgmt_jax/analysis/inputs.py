"""Loads the model and the data that all analyses share."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from vgmt_jax.analysis.request import AnalysisRequest
from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.public_corpora import find_corpus
from vgmt_jax.data.splits import Split
from vgmt_jax.errors import UserError
from vgmt_jax.evaluation.data import EvaluationData, load_evaluation_data
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.base import Model


class NotApplicableError(Exception):
    """An analysis does not apply to the model or the data. The message goes to `not_run`."""


@dataclasses.dataclass(frozen=True)
class AnalysisInputs:
    """A model and the data that `request` names.

    Attributes:
        sees_images: Whether regions are among the model's inputs.
        data: The analyzed split, and any contrastive pairs.
        train_split: The corpus's training set, if it has one.
        pooled_splits: The further splits that `request.pool` names.
    """

    trained: TrainedModel
    model: Model
    request: AnalysisRequest
    sees_images: bool
    corpus: Corpus
    data: EvaluationData
    train_split: Split | None
    pooled_splits: tuple[Split, ...] = ()

    @property
    def split(self) -> Split:
        """The analyzed split."""
        (split,) = self.data.splits.values()
        return split

    @property
    def has_images(self) -> bool:
        """Whether the split has two or more distinct images, as shuffling and retrieval need."""
        return len(np.unique(self.split.image_indices[self.split.has_image])) > 1

    def list_parallel_splits(self) -> list[Split]:
        """Returns the sentence pairs in which word alignment counts co-occurrences."""
        return [self.split, self.train_split] if self.train_split else [self.split]

    def require_images(self) -> None:
        """Raises `NotApplicableError` unless the split has images."""
        if not self.has_images:
            raise NotApplicableError("needs --features with this test set's images")

    def require_image_input(self) -> None:
        """Raises `NotApplicableError` unless the model takes images and the split has them."""
        if not self.sees_images:
            raise NotApplicableError("the model takes no image")
        self.require_images()


def load_inputs(trained: TrainedModel, request: AnalysisRequest) -> AnalysisInputs:
    """Reads and checks the data that `request` names, before any analysis starts."""
    metadata = trained.metadata
    model = build_model(metadata.model)
    # A masked language model takes regions if it was trained with them.
    sees_images = model.sees_pictures if model.translates else metadata.model.features is not None
    missing_images = request.missing_images if sees_images else "text_only"
    store = trained.open_store(request.features or None, missing_images)
    languages = metadata.source, metadata.target
    corpus = Corpus(find_corpus(request.data, *languages), *languages)
    split_name = request.split.lower() or next(iter(corpus.list_test_names()), "val")
    data = load_evaluation_data(
        corpus,
        [split_name],
        store=store,
        missing_images=missing_images,
        sees_images=sees_images,
        scoring=request.scoring,
    )
    split = data.splits[split_name]
    if not len(split):
        raise UserError(f"{split.origin}: none of its images is in {request.features}")
    pooled_names = dict.fromkeys(name.strip() for name in request.pool.lower().split(","))
    pooled_splits = tuple(
        corpus.read(name, store, missing_images)
        for name in pooled_names
        if name not in ("", split_name)
    )
    return AnalysisInputs(
        trained=trained,
        model=model,
        request=request,
        sees_images=sees_images,
        corpus=corpus,
        data=dataclasses.replace(data, splits={split.name: split}),
        train_split=corpus.read("train", store, "text_only") if corpus.has_split("train") else None,
        pooled_splits=pooled_splits,
    )


def concatenate_splits(splits: Sequence[Split]) -> Split:
    """Returns the sentences of unmasked splits with one store, under the first one's name."""
    first = splits[0]
    return dataclasses.replace(
        first,
        text={
            language: [sentence for split in splits for sentence in split.text[language]]
            for language in first.text
        },
        image_indices=np.concatenate([split.image_indices for split in splits]),
        line_numbers=np.concatenate([split.line_numbers for split in splits]),
    )
