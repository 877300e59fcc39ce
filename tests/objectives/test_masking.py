import jax
import numpy as np
import pytest

from tests import tiny
from vgmt_jax.objectives.masked_lm import MaskedLMLoss
from vgmt_jax.objectives.masking import MaskingSettings
from vgmt_jax.tokenization.tokenizer import EOS, MASK

BATCH_SIZE = 20_000
MODEL, VARIABLES = tiny.build_tiny_model("masked_lm")


def apply_masking(batch, step=0, **settings):
    objective = MaskedLMLoss(MODEL, MaskingSettings(**settings))
    rng = tiny.make_rng(len(batch.source.tokens), step)
    return jax.device_get(
        tiny.jit_on_devices(lambda _, b: objective.apply_masking(b, rng))((), batch)
    )


def compute_metrics(batch, **settings):
    objective = MaskedLMLoss(MODEL, MaskingSettings(**settings))
    rng = tiny.make_rng(len(batch.source.tokens))
    return tiny.jit_on_devices(lambda v, b: objective(v, b, rng).metrics)(VARIABLES, batch)


@pytest.fixture(scope="module")
def batch():
    return tiny.make_batch(BATCH_SIZE, joined=True)


def test_apply_masking_samples_and_corrupts_tokens_with_stated_probabilities(batch):
    masked_inputs, masked_tokens, _ = apply_masking(batch)
    before, after = batch.source.tokens, masked_inputs.text.tokens
    eligible = (batch.source.segments > 0) & (np.arange(before.shape[1]) > 0)
    assert not masked_tokens.is_selected[~eligible].any()
    assert (after == before)[~masked_tokens.is_selected].all()
    for subset in (eligible, eligible & (before == EOS), eligible & (np.arange(20) == 1)):
        assert masked_tokens.is_selected[subset].mean() == pytest.approx(0.15, abs=0.007)
    chance_probability = 0.1 / tiny.VOCABULARY
    assert (after == MASK)[masked_tokens.is_selected].mean() == pytest.approx(
        0.8 + chance_probability, abs=0.007
    )
    assert (after == before)[masked_tokens.is_selected].mean() == pytest.approx(
        0.1 + chance_probability, abs=0.007
    )
    assert set(after[masked_tokens.is_selected & (after != before)]) == set(range(tiny.VOCABULARY))


def test_apply_masking_skips_first_token_of_each_packed_example():
    packed = tiny.make_batch(4, joined=True, has_images=False, length=20, slots=[[0, 1], [2, 3]])
    text, is_selected = packed.source, apply_masking(packed, word_rate=1.0)[1].is_selected
    is_first = (text.positions == 0) & (text.languages == tiny.ENGLISH)
    np.testing.assert_array_equal(is_selected, (text.segments > 0) & ~is_first)


def test_apply_masking_corrupts_regions_with_stated_probabilities(batch):
    masked_inputs, _, masked_regions = apply_masking(batch)
    before, is_region = batch.regions, batch.regions.mask
    replaced = (masked_inputs.regions.features != before.features).any(axis=-1)
    kept = masked_regions.is_selected & ~replaced & ~masked_inputs.masked_regions
    fractions = [
        subset[is_region].mean() for subset in (masked_inputs.masked_regions, replaced, kept)
    ]
    np.testing.assert_allclose(fractions, [0.12, 0.015, 0.015], rtol=0.1)
    assert not masked_regions.is_selected[~is_region].any()
    np.testing.assert_array_equal(masked_inputs.regions.boxes, before.boxes)
    real_features = {features.tobytes() for features in before.features[is_region]}
    assert {
        features.tobytes() for features in masked_inputs.regions.features[replaced]
    } <= real_features


@pytest.mark.parametrize(
    ("strategy", "is_ignored"), [("embedding", True), ("zero", True), ("none", False)]
)
def test_label_logits_ignore_features_of_masked_regions(strategy, is_ignored):
    batch = tiny.make_batch(16, joined=True)
    masked = apply_masking(batch)[0].masked_regions
    features = np.where(masked[..., None], 5, batch.regions.features)
    altered = batch._replace(regions=batch.regions._replace(features=features))
    replaced = (apply_masking(batch)[0].regions.features != batch.regions.features).any(axis=(1, 2))
    outputs = [
        MODEL.apply(VARIABLES, apply_masking(b, regions=strategy)[0])[1][~replaced]
        for b in (batch, altered)
    ]
    assert np.allclose(*outputs) == is_ignored


def test_apply_masking_differs_between_steps():
    batch = tiny.make_batch(16, joined=True)
    assert (apply_masking(batch, 0)[1].is_selected != apply_masking(batch, 1)[1].is_selected).any()


def test_masked_lm_loss_equals_cross_entropy_of_full_logits_at_masked_positions():
    batch = tiny.make_batch(32, joined=True)
    masked_inputs, masked_tokens, regions = apply_masking(batch)
    all_positions = masked_inputs._replace(
        token_positions=np.tile(np.arange(20), (32, 1)),
        region_positions=np.tile(np.arange(5), (32, 1)),
    )
    token_log_probs, label_log_probs = map(
        jax.nn.log_softmax, MODEL.apply(VARIABLES, all_positions)
    )
    confident = regions.is_selected & (batch.regions.scores >= 0.4)
    expected = {
        "word_loss": -token_log_probs[
            *masked_tokens.is_selected.nonzero(), batch.source.tokens[masked_tokens.is_selected]
        ].mean(),
        "label_loss": -label_log_probs[
            *confident.nonzero(), batch.regions.labels[confident]
        ].mean(),
    }
    metrics = compute_metrics(batch, min_label_score=0.4)
    tiny.assert_close({name: metrics[name].compute() for name in metrics}, expected)


def test_object_preference_changes_positions_but_not_their_count(batch):
    object_tokens = np.full((len(tiny.FEATURES.labels), 2), -1)
    object_tokens[3] = 20, 21
    objective = MaskedLMLoss(MODEL, MaskingSettings(object_preference=20), object_tokens)
    is_selected = tiny.jit_on_devices(
        lambda _, b: objective.apply_masking(b, tiny.make_rng(BATCH_SIZE))[1].is_selected
    )((), batch)
    regions, is_object_token = batch.regions, np.isin(batch.source.tokens, (20, 21))
    is_detected = ((regions.labels == 3) & (regions.scores >= 0.7) & regions.mask).any(axis=1)[
        :, None
    ]
    assert is_selected[is_object_token & is_detected].mean() > 0.7
    assert is_selected[is_object_token & ~is_detected].mean() == pytest.approx(0.15, abs=0.015)
    assert is_selected.sum() == apply_masking(batch)[1].is_selected.sum()
