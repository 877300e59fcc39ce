"""The step that the loop runs equals `train_step` on split parameters and host batches."""

import functools

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from vgmt_jax.data.examples import Examples
from vgmt_jax.data.feature_pipeline import stream_batches
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.image_names import NO_IMAGE
from vgmt_jax.data.sampler import BatchSampler, HostShard
from vgmt_jax.models.noise import DropoutRates
from vgmt_jax.objectives.base import LossOutput, masked_average
from vgmt_jax.training import batch_feed
from vgmt_jax.training.batch_feed import BatchFeed, BatchSource, gather_batch
from vgmt_jax.training.compiled_step import CompiledStep
from vgmt_jax.training.data_parallel import DataParallel
from vgmt_jax.training.metric_logger import average_metrics
from vgmt_jax.training.optimizers import OptimizerSettings
from vgmt_jax.training.param_layout import ParamLayout
from vgmt_jax.training.step import ComputeConfig, create_train_state, train_step
from vgmt_jax.training.updates import UpdateSpec, build_update

KERNEL_SHAPES = st.sampled_from([(4, 6), (6, 4), (2, 2, 6), (1, 1)])
LAYERS = st.fixed_dictionaries({"kernel": KERNEL_SHAPES}, optional={"bias": st.just((3,))})


def make_params(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda shape: rng.standard_normal(shape, np.float32),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


@settings(max_examples=25)
@given(
    st.dictionaries(st.sampled_from("abcd"), LAYERS, min_size=1), st.sets(st.sampled_from("abcd"))
)
def test_param_layout_split_inverts_merge(shapes, frozen_names):
    params = make_params(shapes | {"table": {"embedding": (300, 300)}, "word_bias": (5,)})
    layout = ParamLayout(params, dict.fromkeys(frozen_names, "frozen"))
    tree = {"params": params}, optax.ScaleByAdamState(np.int32(3), params, params)
    merged = layout.merge(tree)
    assert optax.tree.size(merged) == optax.tree.size(tree)
    assert len(jax.tree.leaves(merged[0])) <= 2 * (3 + 1) + 1  # 3 matrix shapes; the large table
    jax.tree.map(
        functools.partial(np.testing.assert_array_equal, strict=True), layout.split(merged), tree
    )


def compute_sine_loss(variables, batch, rng):
    total = sum(jax.numpy.sin(leaf).sum() for leaf in jax.tree.leaves(variables["params"]))
    values = total * rng.uniform("weights", batch.source.tokens.shape)
    return LossOutput({"loss": masked_average(values, batch.source.segments > 0)}, {"loss": 1.0})


def test_compiled_step_equals_train_step_on_split_parameters():
    layer = {"kernel": (4, 6), "bias": (6,)}
    shapes = {
        "a": layer,
        "b": {"x": layer, "y": {"kernel": (2, 2, 6)}},
        "c": layer,
        "frozen": layer,
    }
    variables = {"params": make_params(shapes | {"word_bias": (5,)})}
    optimizers = {
        ("word_bias", "a", "b"): OptimizerSettings(0.1, 0.2, weight_decay=0.1, clip_norm=0.5),
        ("c",): OptimizerSettings(0.3),
    }
    arguments = (
        [build_update(UpdateSpec(compute_sine_loss, optimizers), 10, 10)],
        DropoutRates(),
        ComputeConfig("float32"),
    )
    data_parallel, batch = DataParallel(jax.devices()[:2]), tiny.make_batch()
    plain_step = data_parallel.jit(functools.partial(train_step, *arguments))
    step_fn = CompiledStep(*arguments, data_parallel, variables)
    expected = create_train_state(variables, arguments[0], seed=7)
    leaves = step_fn.put_state(step_fn.create_state(variables, seed=7))
    for _ in range(3):
        expected, expected_metrics = plain_step(expected, batch)
        leaves, metrics = step_fn(leaves, data_parallel.shard_batch(batch))
    assert len(leaves) < len(jax.tree.leaves(expected))
    tiny.assert_close(step_fn.fetch_state(leaves), expected)
    means = average_metrics([metrics])
    for name, metric in expected_metrics.items():
        assert means[name] == pytest.approx(float(metric.compute()), rel=1e-5)


@pytest.mark.parametrize("is_resident", [True, False])
def test_batch_feed_gives_the_batches_of_the_sampler(corpus, monkeypatch, is_resident):
    if not is_resident:
        monkeypatch.setattr(batch_feed, "_MAX_HOST_BYTES", 0)
    sides = tuple((tiny.make_sentences(40, language),) for language in (tiny.ENGLISH, tiny.GERMAN))
    image_indices = np.where(np.arange(40) % 3, 80 - np.arange(40) // 2, NO_IMAGE)
    sampler = BatchSampler(Examples(sides, image_indices), 7, 0, pack=True, host_shard=HostShard(4))
    store = FeatureStore(corpus / "features")
    feed = BatchFeed(
        BatchSource(sampler, store, functools.partial(stream_batches, sampler, store)),
        DataParallel(),
    )
    assert (feed.resident_data is not None) == is_resident
    steps = range(2, sampler.steps_per_epoch + 3)
    for step, inputs in zip(steps, feed.stream(steps), strict=True):
        actual = jax.jit(gather_batch)(inputs, feed.resident_data)
        tiny.assert_close(actual, sampler.get_batch(step, store), tolerance=0)
