"""Evaluates imagined features: image retrieval (ImagiT, section 5.1), variation and ablation."""

import dataclasses
import functools
from typing import cast

import jax
import numpy as np

from vgmt_jax.data.examples import RaggedTokens
from vgmt_jax.data.records import Batch, Regions
from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.batching import make_inference_examples, map_batched
from vgmt_jax.decoding.translator import Translator
from vgmt_jax.evaluation.results import (
    ImaginationScores,
    Recalls,
    RetrievalExample,
    RetrievalScores,
)
from vgmt_jax.metrics.differences import serialize_comparison
from vgmt_jax.metrics.scores import Scorer
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.base import Model, Variables
from vgmt_jax.objectives.imagit import l2_normalize

RECALL_CUTOFFS = (1, 5, 10)
_NUM_NEAREST_IMAGES = 5
_IMAGE_BATCH_SIZE = 256


def compute_imagined_features(trained: TrainedModel, split: Split) -> np.ndarray:
    """Returns the features imagined from the sources, [num_sentences, num_cells, visual_width]."""
    spec = trained.metadata.model
    language_id = spec.languages.index(trained.metadata.source)
    sources = RaggedTokens.from_token_ids(split.encode(trained.tokenizer), language_id)
    examples = make_inference_examples([[sources]], None)
    imagine_batch = functools.partial(_imagine_batch, build_model(spec))
    return np.stack(map_batched(examples, None, imagine_batch, trained.variables))


def compute_similarities(
    trained: TrainedModel, split: Split, features: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compares each sentence's mean imagined feature with each pooled image of the split.

    Args:
        trained: A model that imagines features.
        split: A split in which every sentence has an image.
        features: The imagined features of some sentences, [num_sentences, num_cells, width].

    Returns:
        (the distinct image indices, sorted [num_images], cosines [num_sentences, num_images]).
    """
    assert split.store is not None
    model = build_model(trained.metadata.model)
    image_indices = np.unique(split.image_indices)
    pooled_batches = []
    for start in range(0, len(image_indices), _IMAGE_BATCH_SIZE):
        regions = split.store.lookup(image_indices[start : start + _IMAGE_BATCH_SIZE])
        pooled_batches.append(_pool_images(model, trained.variables, regions))
    image_vectors = l2_normalize(np.concatenate(pooled_batches))
    sentence_vectors = l2_normalize(features.mean(axis=1))
    return image_indices, np.asarray(sentence_vectors @ image_vectors.T)


def compute_ranks(similarities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Ranks each query's correct candidate. A tie counts against it.

    Args:
        similarities: [num_queries, num_candidates].
        labels: [num_queries], the index of the correct candidate.

    Returns:
        [num_queries], ranks that start at 1.
    """
    label_similarities = similarities[np.arange(len(similarities)), labels, None]
    return (similarities >= label_similarities).sum(axis=1)


def evaluate_retrieval(
    trained: TrainedModel, split: Split, features: np.ndarray | None = None
) -> RetrievalScores | None:
    """Retrieves each sentence's image among the split's images; returns None if it has none.

    Args:
        trained: A model that imagines features.
        split: The sentences.
        features: The result of `compute_imagined_features` for all of them, if it is at hand.
    """
    has_image, split = split.has_image, split.select_with_images()
    if not len(split):
        return None
    features = (
        compute_imagined_features(trained, split) if features is None else features[has_image]
    )
    image_indices, similarities = compute_similarities(trained, split, features)
    ranks = compute_ranks(similarities, np.searchsorted(image_indices, split.image_indices))
    image_count = len(image_indices)
    recalls = _make_recalls([float((ranks <= cutoff).mean()) for cutoff in RECALL_CUTOFFS])
    chance = _make_recalls([min(1.0, cutoff / image_count) for cutoff in RECALL_CUTOFFS])
    return {**recalls, "pool": image_count, "chance": chance}


def _make_recalls(fractions: list[float]) -> Recalls:
    by_cutoff = zip(RECALL_CUTOFFS, fractions, strict=True)
    return cast(Recalls, {f"r@{cutoff}": round(100 * value, 2) for cutoff, value in by_cutoff})


def find_nearest_images(
    trained: TrainedModel, split: Split, num_examples: int = 6
) -> list[RetrievalExample]:
    """Returns the retrieval results of the first `num_examples` sentences that have an image."""
    split = split.select_with_images()
    assert split.store is not None
    shown = split.select(np.arange(len(split)) < num_examples)
    features = compute_imagined_features(trained, shown)
    image_indices, similarities = compute_similarities(trained, split, features)
    ranks = compute_ranks(similarities, np.searchsorted(image_indices, shown.image_indices))
    image_names = split.store.names
    examples = []
    for index in range(len(shown)):
        nearest = image_indices[np.argsort(-similarities[index])[:_NUM_NEAREST_IMAGES]]
        examples.append(
            RetrievalExample(
                source=split.source[index],
                picture=image_names[split.image_indices[index]],
                rank=int(ranks[index]),
                nearest=[image_names[image_index] for image_index in nearest],
            )
        )
    return examples


def evaluate_imagination(
    translator: Translator, split: Split, translations: list[str], features: np.ndarray
) -> ImaginationScores:
    """Tests whether the imagined features vary between sentences, and affect the translations.

    A collapsed generator has no `variation`. Zeroing one that the decoder ignores costs no BLEU.

    Args:
        translator: A single model that imagines features.
        split: The sentences.
        translations: What `translator` gave for them.
        features: The result of `compute_imagined_features` for them.
    """
    variation = float(features.var(axis=0).mean() / (features**2).mean())

    zeroed_translations = make_zeroed_translator(translator).translate_split(split, warn=False)

    scorer = Scorer([split.target], translator.metadata.target)
    comparison = scorer.compare(translations, zeroed_translations, "bleu_tokenized")
    zeroed_scores = scorer.compute_metrics(zeroed_translations, ["bleu_tokenized"])
    scores = {
        "variation": round(100 * variation, 2),
        "bleu_tokenized_zeroed": zeroed_scores["bleu_tokenized"],
        **serialize_comparison("zeroed", comparison),
    }
    return cast(ImaginationScores, scores)


def make_zeroed_translator(translator: Translator) -> Translator:
    """Returns a translator with the same settings, whose imagined features are all 0."""
    trained = translator.trained
    zeroed_variables = translator.model.zero_imagination(trained.variables)
    return Translator(
        dataclasses.replace(trained, variables=zeroed_variables),
        search=translator.search,
        precision=translator.precision,
        guidance=translator.guidance,
    )


@functools.partial(jax.jit, static_argnums=0)
def _imagine_batch(model: Model, variables: Variables, batch: Batch) -> jax.Array:
    return model.bind(variables).imagine(batch.source, None).tokens


@functools.partial(jax.jit, static_argnums=0)
def _pool_images(model: Model, variables: Variables, regions: Regions) -> jax.Array:
    return model.bind(variables).pool_image(regions)
