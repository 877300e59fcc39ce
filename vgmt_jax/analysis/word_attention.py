"""Attention from a sentence's words to the image's regions (VTLM thesis, figures 5.7 and 5.8)."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import msgspec
import numpy as np

from vgmt_jax.analysis.inputs import AnalysisInputs, NotApplicableError, concatenate_splits
from vgmt_jax.analysis.result import Result
from vgmt_jax.analysis.word_alignment import align_mentions
from vgmt_jax.data.mentions import Mention, find_listed_words
from vgmt_jax.data.records import Array, Batch
from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.batching import map_batched
from vgmt_jax.decoding.forced import encode_split
from vgmt_jax.errors import UserError
from vgmt_jax.models.attention_maps import compute_attention_maps
from vgmt_jax.models.base import Model, Variables
from vgmt_jax.tokenization.tokenizer import MASK

_NUM_DEFAULT_WORDS = 8


class WordWeights(Result, frozen=True):
    """One word's attention to the regions, [layers, heads, regions]."""

    word: str
    weights: list[list[list[float]]]


class WordAttention(Result, frozen=True):
    """Each layer's and head's attention from some words to the regions of their sentence's image.

    Attributes:
        is_masked: Whether the model received the mask token in place of each word in turn.
        boxes: [regions, 4], as (ymin, xmin, ymax, xmax) fractions; all 0 if the store has none.
        labels: Each region's object label; empty if the store has none.
        weights: Those of `word`, [layers, heads, regions].
        other_words: Further words of the sentence. Format versions before 3 have none.
        target: The reference, if the words are from it; empty if they are from `source`.
    """

    line_number: int = msgspec.field(name="line")
    source: str
    word: str
    is_masked: bool = msgspec.field(name="masked")
    image_name: str = msgspec.field(name="picture")
    boxes: list[list[float]]
    labels: list[str]
    weights: list[list[list[float]]]
    other_words: list[WordWeights] = []
    target: str = ""


class _RegionAttention(NamedTuple):
    source: jax.Array | None  # `AttentionMaps.regions`
    target: jax.Array | None  # `AttentionMaps.target_regions`
    region_mask: Array


def analyze_word_attention(inputs: AnalysisInputs) -> WordAttention:
    """Computes the attention from the request's comma-separated `word` in its `line`.

    The default is the last word and the longest words of the first sentence that has an image. A
    pre-trained model receives each word masked. A translator receives it unchanged, and its first
    token is the query. If only the decoder attends to regions, the query is instead the step that
    predicts the word's translation in the reference.
    """
    inputs.require_image_input()
    request, is_masked = inputs.request, not inputs.model.translates
    split, mentions = _select_words(inputs.split.select_with_images(), request.line, request.word)
    store = split.store
    assert store is not None
    attention = _run_model(inputs, split, mentions, is_masked=is_masked)
    side: Literal[0, 1] = 1 if attention[0].source is None else 0
    if attention[0][side] is None:
        raise NotApplicableError(
            "the model records no attention from tokens to regions; see record_region_attention"
        )
    if side == 1:
        mentions = _find_translations(inputs, split, mentions)
    language, (sentence,) = list(split.text.items())[side]
    regions = store.lookup(split.image_indices)
    region_mask, label_names = attention[0].region_mask, store.spec.labels
    words = []
    for mention, example in zip(mentions, attention, strict=False):
        (token_ids,) = inputs.trained.tokenizer.encode([sentence], language, [[mention]])
        # A sentence follows a start token, and a target position predicts the next token.
        query_index = token_ids.index(MASK) + (1 if side == 0 else 0)
        weights = np.asarray(example[side], float)[:, :, query_index][..., region_mask]
        words.append(WordWeights(sentence[slice(*mention)], weights.round(4).tolist()))
    return WordAttention(
        line_number=int(split.line_numbers[0]),
        source=split.source[0],
        word=words[0].word,
        is_masked=is_masked,
        image_name=store.names[split.image_indices[0]],
        boxes=regions.boxes[0, region_mask].astype(float).round(3).tolist(),
        labels=[
            label_names[label] if label_names else "" for label in regions.labels[0, region_mask]
        ],
        weights=words[0].weights,
        other_words=words[1:],
        target=sentence if side == 1 else "",
    )


def _run_model(
    inputs: AnalysisInputs, split: Split, mentions: Sequence[Mention], *, is_masked: bool
) -> list[_RegionAttention]:
    """Returns the attention in one copy of the sentence of `split` per mention."""
    copies = concatenate_splits([split] * len(mentions))
    if is_masked:
        copies = dataclasses.replace(copies, masked_spans=[[mention] for mention in mentions])
    return map_batched(
        encode_split(inputs.trained, copies, joined=is_masked),
        split.store,
        functools.partial(_compute_region_attention, inputs.model),
        inputs.trained.variables,
    )


def _select_words(split: Split, line_number: int, word_list: str) -> tuple[Split, list[Mention]]:
    """Returns the first sentence that has all words, and the last occurrence of each in it."""
    requested_words = [word.strip().lower() for word in word_list.split(",") if word.strip()]
    for index, sentence in enumerate(split.source):
        if line_number and split.line_numbers[index] != line_number:
            continue
        words = dict.fromkeys(requested_words or _list_default_words(sentence))
        occurrences = [find_listed_words([sentence], [word])[0] for word in words]
        if occurrences and all(occurrences):
            selected = split.select(np.arange(len(split)) == index)
            return selected, [mentions[-1] for mentions in occurrences]
    location = f"{split.origin}, line {line_number}" if line_number else split.origin
    requirement = "an image"
    if requested_words:
        requirement += " and the word " + " and ".join(map(repr, requested_words))
    raise UserError(f"{location}: no sentence with {requirement}")


def _list_default_words(sentence: str) -> list[str]:
    """Returns the last word, then the longest others, which are seldom function words, in order."""
    words = [word.lower() for word in re.findall(r"\w+", sentence)]
    others = [word for word in dict.fromkeys(words) if word != words[-1]]
    longest = sorted(others, key=len, reverse=True)[: _NUM_DEFAULT_WORDS - 1]
    return words[-1:] + [word for word in others if word in longest]


def _find_translations(
    inputs: AnalysisInputs, split: Split, mentions: Sequence[Mention]
) -> list[Mention]:
    """Returns the distinct words of the reference that `mentions` are aligned to."""
    (forms,) = align_mentions(split, [list(mentions)], inputs.list_parallel_splits())
    aligned = [find_listed_words(split.target, forms[mention])[0] for mention in mentions]
    translations = list(dict.fromkeys(occurrences[-1] for occurrences in aligned if occurrences))
    if not translations:
        raise NotApplicableError(f"the reference of line {split.line_numbers[0]} has no word")
    return translations


@functools.partial(jax.jit, static_argnums=0)
def _compute_region_attention(model: Model, variables: Variables, batch: Batch) -> _RegionAttention:
    maps = compute_attention_maps(model, variables, batch)
    assert batch.regions is not None
    return _RegionAttention(maps.regions, maps.target_regions, batch.regions.mask)
