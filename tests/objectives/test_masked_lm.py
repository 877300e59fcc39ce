import jax
import numpy as np
import pytest
import scipy.spatial

from tests import tiny
from vgmt_jax.objectives.feature_regression import FeatureRegression
from vgmt_jax.objectives.masked_lm import MaskedLMLoss
from vgmt_jax.objectives.masking import MaskingSettings
from vgmt_jax.tokenization.tokenizer import MASK, NUM_SPECIAL_TOKENS


def test_masked_lm_loss_excludes_mask_targets():
    model, variables = tiny.build_tiny_model("masked_lm")
    batch = tiny.make_batch(4, joined=True)._replace(regions=None)
    tokens = np.where(batch.source.tokens >= NUM_SPECIAL_TOKENS, MASK, batch.source.tokens)
    batch = batch._replace(source=batch.source._replace(tokens=tokens))
    objective = MaskedLMLoss(model, MaskingSettings(word_rate=1.0))
    metrics = jax.jit(lambda *inputs: objective(*inputs).metrics)(
        variables, batch, tiny.make_rng(4)
    )
    assert metrics["word_loss"].count == 4 * 3  # each pair's `</s>` tokens, except the first


def test_feature_loss_is_the_cosine_distance_to_the_uncorrupted_regions():
    model, variables = tiny.build_tiny_model("masked_lm")
    batch = tiny.make_batch(4, joined=True)
    mean, scale = np.random.default_rng(0).random((2, tiny.FEATURES.width), np.float32)
    settings = MaskingSettings(region_rate=0.5, regions="zero", min_label_score=0.9)
    objective = MaskedLMLoss(model, settings, regression=FeatureRegression(mean, scale))

    def compute_outputs(variables, batch):
        inputs, _, masked_regions = objective.apply_masking(batch, tiny.make_rng(4))
        _, predictions = model.bind(variables).predict_features(inputs, None)
        return objective(variables, batch, tiny.make_rng(4)).metrics, masked_regions, predictions

    outputs = tiny.jit_on_devices(compute_outputs)(variables, batch)
    metrics, (positions, is_valid, _), predictions = jax.device_get(outputs)
    targets = (batch.regions.features[np.arange(4)[:, None], positions] - mean) * scale
    distances = scipy.spatial.distance.cdist(predictions[is_valid], targets[is_valid], "cosine")
    assert list(metrics) == ["feature_loss", "word_loss"]
    assert metrics["feature_loss"].compute() == pytest.approx(distances.diagonal().mean(), abs=1e-5)
