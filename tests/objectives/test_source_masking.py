import json
import re

import jax
import numpy as np
import pytest

from tests import tiny
from vgmt_jax.data.examples import Examples, RaggedTokens, collate
from vgmt_jax.data.feature_store import FeatureSpec, FeatureStore, Picture, write_store
from vgmt_jax.data.image_names import NO_IMAGE
from vgmt_jax.data.records import Batch
from vgmt_jax.objectives.corpus_statistics import compute_image_association
from vgmt_jax.objectives.image_dropout import ImageDropout
from vgmt_jax.objectives.source_masking import SourceMasker, SourceMaskingSettings
from vgmt_jax.objectives.subword_noise import SubwordSplitter
from vgmt_jax.objectives.translation import TranslationLoss
from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer
from vgmt_jax.tokenization.tokenizer import MASK, NUM_SPECIAL_TOKENS
from vgmt_jax.tokenization.vtlm_bpe import VTLMTokenizer

SENTENCE = 'A man, in red t-shirts, sees "dogs".'
LENGTH = 48


def create_sentencepiece_tokenizer():
    return SentencePieceTokenizer.learn([SENTENCE, "A man in red."], size=300)


def create_vtlm_tokenizer():
    characters = sorted(set(SENTENCE.lower()) - {" "})
    tokens = [f"<special{index}>" for index in range(NUM_SPECIAL_TOKENS)]
    tokens += ["in", *characters, *(f"{character}@@" for character in characters)]
    vocabulary = {"words": tokens, "counts": [1] * len(tokens), "codes": ["i n</w> 1"]}
    return VTLMTokenizer(json.dumps(vocabulary).encode())


def make_text(token_ids):
    indices = np.arange(len(token_ids))[:, None]
    return collate([RaggedTokens.from_token_ids(token_ids, tiny.ENGLISH)], indices, LENGTH)


def build_masker(tokenizer, association=np.inf, **settings):
    association = np.broadcast_to(association, len(tokenizer))
    settings = SourceMaskingSettings(**settings)
    return SourceMasker.from_association(settings, tokenizer.build_word_table(), association)


def apply_masker(masker, text, step=0):
    batch_size = len(text.tokens)
    return jax.jit(masker.__call__)(
        text, np.ones(batch_size, bool), tiny.make_rng(batch_size, step)
    )


def list_sequences(text):
    return {tuple(sequence.ravel().tolist()) for sequence in np.stack(text, axis=1)}


@pytest.mark.parametrize("create", [create_sentencepiece_tokenizer, create_vtlm_tokenizer])
def test_source_masker_gives_exactly_the_encodings_of_masked_spans(create):
    tokenizer = create()
    spans = [match.span() for match in re.finditer(r"[\w-]+", SENTENCE)]
    subsets = [
        [span for index, span in enumerate(spans) if bits >> index & 1]
        for bits in range(2 ** len(spans))
    ]
    encodings = tokenizer.encode([SENTENCE] * len(subsets), "en", subsets)
    assert len(encodings[0]) > len(encodings[-1]) + 3  # some words have several tokens
    masker = build_masker(tokenizer, word_rate=0.5, intact_fraction=0.0)
    masked = apply_masker(masker, make_text([encodings[0]] * 2000))
    assert list_sequences(masked) == list_sequences(make_text(encodings))


def test_source_masker_masks_single_tokens_in_a_script_without_spaces():
    tokenizer = SentencePieceTokenizer.learn(["犬が走る。", "る走が犬。"], size=276)
    (token_ids,) = tokenizer.encode(["犬が走る。"], "ja")
    masker = build_masker(tokenizer, word_rate=1.0, intact_fraction=0.0)
    assert (apply_masker(masker, make_text([token_ids])).tokens == MASK).sum() == 4


def test_source_masker_follows_the_rates_and_resamples_at_each_step():
    tokenizer = SentencePieceTokenizer.learn(["a dog"])
    (token_ids,) = tokenizer.encode(["a dog"], "en")
    association = np.full(len(tokenizer), 3.0)
    association[token_ids[0]] = 0.25
    settings = {"word_rate": 0.8, "intact_fraction": 0.25, "association_threshold": 1.0}
    masker, text = build_masker(tokenizer, association, **settings), make_text([token_ids] * 2000)
    is_masked = np.asarray(apply_masker(masker, text).tokens == MASK)
    assert is_masked.mean(axis=0)[1:3] == pytest.approx([0.75 * 0.2, 0.75 * 0.8], abs=0.03)
    assert (is_masked != (apply_masker(masker, text, step=1).tokens == MASK)).any()


def test_augment_batch_masks_only_training_sources_with_a_true_image():
    tokenizer = create_sentencepiece_tokenizer()
    text = make_text(tokenizer.encode([SENTENCE] * 400, "en"))
    batch = Batch(text, text, tiny.make_regions(400))
    loss = TranslationLoss(
        model=None,
        splitter=SubwordSplitter(tokenizer.build_split_table(), 0.2, 512),
        masker=build_masker(tokenizer, word_rate=1.0, intact_fraction=0.0),
        image_dropout=ImageDropout(0.25, 0.5),
    )
    assert loss.augment_batch(batch, None) is batch
    augment = jax.jit(loss.augment_batch)
    source, target, regions = jax.device_get(augment(batch, tiny.make_rng(400)))
    is_dropped, is_true = ~regions.mask.any(axis=1), regions.features.any(axis=(1, 2))
    assert (is_dropped.mean(), is_true.mean()) == pytest.approx((0.25, 0.375), abs=0.06)
    np.testing.assert_equal(regions.mask[~is_dropped], batch.regions.mask[~is_dropped])
    np.testing.assert_equal(regions.boxes.any(axis=(1, 2)), is_true)
    np.testing.assert_equal((source.tokens == MASK).sum(axis=1), 7 * is_true)
    assert MASK not in target.tokens
    text_only = augment(batch._replace(regions=None), tiny.make_rng(400))
    assert MASK not in np.asarray(text_only.source.tokens)


@pytest.mark.parametrize("scale", [0.01, 100])
def test_image_association_is_the_mahalanobis_distance_at_any_scale(tmp_path, scale):
    everywhere, visible, unrelated, unseen = range(20, 24)
    features = np.random.default_rng(0).normal(size=(400, 2, 3)) + 1
    features[:100, :, 0] += 5
    with write_store(tmp_path / "features", FeatureSpec("test", 3, 2, has_boxes=False)) as writer:
        for index, image in enumerate(scale * features):
            writer.add(Picture(str(index), image))
    token_ids = [
        [everywhere, visible if index < 100 else everywhere, unrelated if index % 2 else everywhere]
        for index in range(400)
    ]
    sentences = RaggedTokens.from_token_ids([*token_ids, [unseen]], tiny.ENGLISH)
    examples = Examples(((sentences,),), np.append(np.arange(400), NO_IMAGE))
    association = compute_image_association(examples, FeatureStore(tmp_path / "features"), 24)
    pooled = features.mean(axis=1)
    difference = pooled[:100].mean(axis=0) - pooled.mean(axis=0)
    expected = difference @ np.linalg.solve(np.cov(pooled.T, bias=True), difference)
    assert association[20:] == pytest.approx([0, expected, 0, np.inf], abs=0.03)
