"""Attention weights of sentence pairs, as labeled NumPy arrays without padding."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from vgmt_jax.data.examples import RaggedTokens, check_lengths
from vgmt_jax.data.records import Batch, Regions
from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.batching import make_inference_examples, map_batched
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.attention_maps import AttentionMaps, compute_attention_maps
from vgmt_jax.models.base import Model, Variables
from vgmt_jax.tokenization.tokenizer import EOS

type _AxisLabels = dict[int, str]  # the label of each position that is not padding


class LabeledAttention(NamedTuple):
    """Attention weights, with a label for each query and each key."""

    weights: np.ndarray  # float32 [layers, heads, queries, keys]
    query_labels: list[str]
    key_labels: list[str]


class SentenceAttention(NamedTuple):
    """The attention of one sentence pair. A field that does not apply to the model is None.

    Attributes:
        translation: The translation that the decoder was run on.
        cross: From each target token, at the step that predicts it, to the encoder's output.
        encoder: The encoder's self-attention, including any visual positions.
        regions: From each source token to the image's regions.
        target_regions: From each target token, at the step that predicts it, to the regions.
    """

    translation: str
    cross: LabeledAttention | None
    encoder: LabeledAttention | None
    regions: LabeledAttention | None
    target_regions: LabeledAttention | None


def compute_sentence_attention(
    trained: TrainedModel, split: Split, target_ids: Sequence[list[int]]
) -> list[SentenceAttention]:
    """Runs a model on the sources and images of `split`, with `target_ids` as the targets."""
    metadata, tokenizer = trained.metadata, trained.tokenizer
    spec = metadata.model
    model = build_model(spec)
    source_ids = split.encode(tokenizer)
    max_positions = spec.transformer.max_positions
    check_lengths(source_ids, max_positions, split.origin, split.line_numbers)
    # The decoder does not read the final `</s>`, so a target may be one token longer.
    check_lengths(target_ids, max_positions + 1, split.origin, split.line_numbers)
    source = RaggedTokens.from_token_ids(source_ids, spec.languages.index(metadata.source))
    target = RaggedTokens.from_token_ids(target_ids, spec.languages.index(metadata.target))
    examples = make_inference_examples([[source], [target.drop_final_eos()]], split.image_indices)
    compute = functools.partial(_compute_batch_attention, model)
    outputs = map_batched(examples, split.store, compute, trained.variables)

    vocabulary = tokenizer.get_tokens()
    class_names = split.store.spec.labels if split.store else ()
    results = []
    for (maps, batch), source_id, target_id in zip(outputs, source_ids, target_ids, strict=True):
        source_labels = dict(enumerate(vocabulary[token] for token in [EOS, *source_id, EOS]))
        target_labels = dict(enumerate(vocabulary[token] for token in [*target_id, EOS]))
        region_labels = _label_regions(batch.regions, class_names)
        label_inputs = functools.partial(_label_inputs, maps, batch, source_labels, region_labels)
        cross = encoder = regions = target_regions = None
        if maps.cross is not None:
            cross = _select(maps.cross, target_labels, label_inputs(maps.cross.shape[-1]))
        if maps.encoder is not None:
            query_labels, key_labels = map(label_inputs, maps.encoder.shape[-2:])
            encoder = _select(maps.encoder, query_labels, key_labels)
        if maps.regions is not None:
            regions = _select(maps.regions, source_labels, region_labels)
        if maps.target_regions is not None:
            target_regions = _select(maps.target_regions, target_labels, region_labels)
        translation = tokenizer.decode(target_id, metadata.target)
        results.append(SentenceAttention(translation, cross, encoder, regions, target_regions))
    return results


@functools.partial(jax.jit, static_argnums=0)
def _compute_batch_attention(
    model: Model, variables: Variables, batch: Batch
) -> tuple[AttentionMaps, Batch]:
    """Also returns the batch for labeling, without the features, which are large."""
    maps = compute_attention_maps(model, variables, batch)
    if batch.regions is not None:
        batch = batch._replace(regions=batch.regions._replace(features=None))
    return maps, batch


def _label_regions(regions: Regions | None, class_names: Sequence[str]) -> _AxisLabels:
    if regions is None:
        return {}
    labels = {}
    for index in np.flatnonzero(regions.mask).tolist():
        if class_names and regions.scores[index] > 0:
            labels[index] = f"<region {index}: {class_names[regions.labels[index]]}>"
        else:
            labels[index] = f"<region {index}>"
    return labels


def _label_inputs(
    maps: AttentionMaps,
    batch: Batch,
    source_labels: _AxisLabels,
    region_labels: _AxisLabels,
    length: int,
) -> _AxisLabels:
    """Labels one example's encoder or memory axis, which has `length` positions with padding."""
    source_length = len(batch.source.tokens)
    is_visual = np.arange(length) < length - source_length
    is_valid = np.ones(length, bool)
    if maps.memory_segments is not None and len(maps.memory_segments) == length:
        is_visual = np.asarray(maps.memory_is_visual)
        is_valid = np.asarray(maps.memory_segments) > 0
    text_positions = np.flatnonzero(~is_visual).tolist()
    if len(text_positions) != source_length:  # the architecture pools or resamples the text
        return {index: f"<position {index}>" for index in np.flatnonzero(is_valid).tolist()}
    labels = {text_positions[index]: label for index, label in source_labels.items()}
    visual_positions = np.flatnonzero(is_visual).tolist()
    if batch.regions is not None and len(visual_positions) == len(batch.regions.mask):
        labels |= {visual_positions[index]: label for index, label in region_labels.items()}
    else:
        for index, position in enumerate(visual_positions):
            if is_valid[position]:
                labels[position] = f"<visual {index}>"
    return dict(sorted(labels.items()))


def _select(weights: jax.Array, queries: _AxisLabels, keys: _AxisLabels) -> LabeledAttention:
    """Removes the padding from weights [layers, heads, queries, keys]."""
    selected = np.asarray(weights, np.float32)[:, :, list(queries)][..., list(keys)]
    return LabeledAttention(selected, list(queries.values()), list(keys.values()))
