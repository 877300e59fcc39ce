"""The architectures that normalize region features and can continue a text-only model."""

import jax
import numpy as np
import pytest

from tests import tiny
from tests.models.test_translators import compute_logits
from vgmt_jax.models.attention_maps import compute_attention_maps
from vgmt_jax.models.region_projection import fit_standardization
from vgmt_jax.models.warm_start import warm_start

ARCHITECTURES = ["selective_attention", "doubly_attentive"]


@pytest.mark.parametrize(
    ("architecture", "norm"), [("selective_attention", "pre"), ("doubly_attentive", "post")]
)
def test_warm_started_model_equals_the_text_only_model(architecture, norm):
    text_model, text_variables = tiny.build_tiny_model("nmt", norm)
    model, batch = tiny.build_tiny_model(architecture, norm)[0], tiny.make_batch()
    variables = warm_start(model.init_variables(0), text_variables, copy_attention=True)
    expected = compute_logits(text_model, text_variables, batch)
    tiny.assert_close(compute_logits(model, variables, batch), expected)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_calibrated_logits_ignore_the_scale_and_offset_of_features(architecture):
    model, variables = tiny.build_tiny_model(architecture)
    batch = tiny.make_batch()

    def compute_calibrated_logits(features):
        regions = batch.regions._replace(features=features)
        calibrated = model.calibrate(variables, lambda: regions)
        return compute_logits(model, calibrated, batch._replace(regions=regions))

    features = (8 * batch.regions.features).round() / 8  # so that float16 holds both exactly
    shifted = 64 * features + np.arange(tiny.FEATURES.width, dtype=np.float16)
    tiny.assert_close(compute_calibrated_logits(shifted), compute_calibrated_logits(features), 1e-4)


@pytest.mark.parametrize(
    ("architecture", "field", "layers", "heads"),
    [("selective_attention", "regions", 1, 1), ("doubly_attentive", "target_regions", 2, 2)],
)
def test_attention_maps_have_the_region_attention(architecture, field, layers, heads):
    model, variables = tiny.build_tiny_model(architecture)
    maps = jax.eval_shape(lambda: compute_attention_maps(model, variables, tiny.make_batch()))
    assert getattr(maps, field).shape == (8, layers, heads, 10, tiny.FEATURES.regions)


def test_fit_standardization_ignores_padding_and_bounds_a_constant_dimension():
    regions = tiny.make_regions(50)
    regions.features[..., 0] = 3
    regions.features[~regions.mask] = 1000
    mean, scale = fit_standardization(regions)
    standardized = (regions.features[regions.mask] - mean) * scale
    tiny.assert_close(standardized.mean(axis=0), 0)
    tiny.assert_close(standardized.std(axis=0)[1:], 1)
    assert scale[0] < 20
