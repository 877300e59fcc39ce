"""Contrastive accuracy, on pairs in CoMMuTE's format (Futeral et al. 2023)."""

import dataclasses
from pathlib import Path
from typing import cast

import numpy as np

from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.splits import MissingImages, Split, read_split
from vgmt_jax.decoding.forced import compute_sentence_losses
from vgmt_jax.decoding.translator import Translator
from vgmt_jax.evaluation.results import SplitScores


def read_contrastive_pairs(
    directory: Path,
    source: str,
    target: str,
    store: FeatureStore | None,
    missing_images: MissingImages,
) -> tuple[Split, Split]:
    """Reads `src.<source>`, `correct.<target>`, `incorrect.<target>` and `img.order`.

    Args:
        directory: The directory of those files, or its parent if it is named `<source>-<target>`.
        source: The source language.
        target: The target language.
        store: The images' features. Without them, `img.order` is not read.
        missing_images: What to do with a sentence whose image is not in `store`.

    Returns:
        (the sources with their correct translations, the same with their incorrect ones).
    """
    pair_directory = directory / f"{source}-{target}"
    if pair_directory.is_dir():
        directory = pair_directory
    file_names = [f"src.{source}", f"correct.{target}", f"incorrect.{target}"]
    if store:
        file_names.append("img.order")
    paths = [directory / name for name in file_names]
    triples = read_split(paths, (source, "correct", "incorrect"), store, missing_images)
    correct, incorrect = (
        dataclasses.replace(triples, text={source: triples.source, target: triples.text[key]})
        for key in ("correct", "incorrect")
    )
    return correct, incorrect


def compute_contrastive_accuracy(
    translator: Translator, correct: Split, incorrect: Split
) -> SplitScores:
    """Computes the percentage of pairs whose correct translation has the lower perplexity.

    A tie counts half. The result also holds the split's counts, and only those if it is empty.
    """
    scores = cast(SplitScores, correct.get_counts())
    if len(correct):
        incorrect_losses = compute_sentence_losses(
            translator.members, incorrect, translator.guidance
        )
        correct_losses = compute_sentence_losses(translator.members, correct, translator.guidance)
        mean_sign = np.sign(incorrect_losses - correct_losses).mean()
        scores["contrastive_accuracy"] = round(50 * float(mean_sign + 1), 4)
    return scores
