import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.examples import Examples, RaggedTokens, collate, make_examples
from vgmt_jax.data.feature_pipeline import stream_batches
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.image_names import NO_IMAGE
from vgmt_jax.data.sampler import BatchSampler, HostShard
from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer


def make_random_pairs(count, image_fraction=0.0):
    sides = tuple((tiny.make_sentences(count, language, max_length=30),) for language in (1, 0))
    indices = np.arange(count)
    return Examples(sides, np.where(indices < image_fraction * count, indices, NO_IMAGE))


def get_token_ids(sentences, index):
    start = sentences.starts[index]
    return sentences.ids[start : start + sentences.lengths[index]].tolist()


def unpack_batch(sampler, step):
    """Yields [source ids, target ids, image index] for each example in the batch of `step`."""
    batch, image_indices = sampler.get_batch(step), sampler.get_image_indices(step)
    for index, segments in enumerate(batch.source.segments):
        for segment in range(1, segments.max() + 1):
            pair = [
                side.tokens[index][side.segments[index] == segment].tolist()
                for side in (batch.source, batch.target)
            ]
            yield [*pair, image_indices[index] if len(image_indices) else NO_IMAGE]


def test_collate_joins_pair_in_vtlm_layout():
    english = RaggedTokens.from_token_ids([[20, 21]], 1)
    german = RaggedTokens.from_token_ids([[30]], 0)
    batch = collate([english, german], np.array([[0]]), 8)
    assert batch.tokens.tolist() == [[1, 20, 21, 1, 1, 30, 1, 2]]
    assert batch.positions.tolist() == [[0, 1, 2, 3, 0, 1, 2, 0]]
    assert batch.languages.tolist() == [[1, 1, 1, 1, 0, 0, 0, 0]]
    assert batch.segments.tolist() == [[1, 1, 1, 1, 1, 1, 1, 0]]


@given(
    count=st.integers(1, 60),
    batch_size=st.integers(1, 20),
    image_fraction=st.floats(0, 1),
    pack=st.booleans(),
    host_count=st.integers(1, 4),
    epoch=st.integers(0, 3),
    block_length=st.sampled_from([0, 1, 5]),
)
def test_sampler_epoch_contains_each_pair_once_with_its_image(
    count, batch_size, image_fraction, pack, host_count, epoch, block_length
):
    examples = make_random_pairs(count, image_fraction)
    host_shards = [HostShard(2 * host_count, index, host_count) for index in range(host_count)]
    samplers = [
        BatchSampler(
            examples, batch_size, seed=3, pack=pack, host_shard=shard, block_length=block_length
        )
        for shard in host_shards
    ]
    steps_per_epoch = samplers[0].steps_per_epoch
    steps = range(epoch * steps_per_epoch, (epoch + 1) * steps_per_epoch)
    actual = []
    for sampler, step in itertools.product(samplers, steps):
        assert len(sampler.get_batch(step).source.tokens) % 2 == 0
        actual += unpack_batch(sampler, step)
    (source,), (target,) = examples.sides
    expected = [
        [get_token_ids(source, index), get_token_ids(target, index), examples.image_indices[index]]
        for index in range(count)
    ]
    assert sorted(actual) == sorted(expected)


def test_sampler_batch_depends_only_on_seed_and_step():
    def create_sampler(seed):
        return BatchSampler(make_random_pairs(200, 0.5), 8, seed, pack=True)

    def get_slots(seed, step):
        return create_sampler(seed).get_indices(step).slots

    sequential_batches = list(map(create_sampler(1).get_batch, range(70)))
    np.testing.assert_equal(create_sampler(1).get_batch(69), sequential_batches[69])
    assert not np.array_equal(get_slots(2, 69), get_slots(1, 69))
    assert not np.array_equal(get_slots(1, 0), get_slots(1, create_sampler(1).steps_per_epoch))


def test_sampler_limits_padding_and_bucket_count():
    examples = make_random_pairs(3000)
    (bucket,) = BatchSampler(examples, 64, 0, pack=True).buckets
    assert examples.get_lengths()[:, 0].sum() / (len(bucket.slots) * bucket.shape.lengths[0]) > 0.88
    assert 2 <= len(BatchSampler(make_random_pairs(30_000, 1.0), 64, 0, pack=True).buckets) <= 5


@pytest.mark.parametrize("block_length", [0, 3])
def test_stream_batches_matches_get_batch(corpus, block_length):
    store, examples = FeatureStore(corpus / "features"), make_random_pairs(50, 0.6)
    sampler = BatchSampler(
        examples, 8, 0, pack=True, host_shard=HostShard(4), block_length=block_length
    )
    steps = range(5, 25)
    for step, batch in zip(steps, stream_batches(sampler, store, steps), strict=True):
        jax.tree.map(np.testing.assert_array_equal, batch, sampler.get_batch(step, store))


def test_block_order_reads_entire_blocks_and_groups_by_length():
    examples = make_random_pairs(64_000, 1.0)
    sampler = BatchSampler(
        examples, 32, 0, pack=True, host_shard=HostShard(2, 1, 2), block_length=20
    )
    window = range(*sampler.get_read_bounds(range(sampler.steps_per_epoch))[3:5])
    indices = np.sort(np.concatenate([sampler.get_image_indices(step) for step in window]))
    assert np.array_equal(indices, (indices[::20, None] + np.arange(20)).ravel())
    assert len(indices) == 16 * 20
    assert len({sampler.get_indices(step).shape for step in window}) > 1
    next_epoch_indices = sampler.get_image_indices(window.start + sampler.steps_per_epoch)
    assert set(sampler.get_image_indices(window.start)) != set(next_epoch_indices)


def test_make_examples_counts_pairs_above_max_tokens(corpus):
    split = Corpus(corpus, "en", "de").read("train", None, "error")
    tokenizer = SentencePieceTokenizer.learn(split.source + split.target)
    pairs = zip(
        tokenizer.encode(split.source, "de"), tokenizer.encode(split.target, "de"), strict=True
    )
    expected = sum(max(map(len, pair)) > 11 for pair in pairs)
    examples, too_long_count = make_examples(split, "pair", tokenizer, ("de", "en"), max_tokens=11)
    assert 0 < too_long_count == expected == len(split) - len(examples)


def test_make_examples_both_ways_adds_reversed_pairs_with_same_images(corpus):
    store = FeatureStore(corpus / "features")
    forward = Corpus(corpus, "en", "de").read("train", store, "error")
    backward = Corpus(corpus, "de", "en").read("train", store, "error")
    tokenizer = SentencePieceTokenizer.learn(forward.source + forward.target)

    def collate_all(split, layout):
        examples, _ = make_examples(split, layout, tokenizer, ("de", "en"), max_tokens=11)
        slots = np.arange(len(examples))[:, None]
        source, target = (collate(side, slots, 13) for side in examples.sides)
        return np.column_stack([*source, *target, examples.image_indices]).tolist()

    expected = collate_all(forward, "pair") + collate_all(backward, "pair")
    assert collate_all(forward, "both_ways") == expected
