import numpy as np
import pytest

from vgmt_jax.metrics import significance
from vgmt_jax.metrics.differences import compare_by_group


def test_compare_by_group_is_calibrated_with_several_captions_per_image(monkeypatch):
    """Under the null, an image shifts the losses of its five captions by one skewed amount."""
    monkeypatch.setattr(significance, "RANDOMIZATION_TRIALS", 199)
    monkeypatch.setattr(significance, "BOOTSTRAP_SAMPLES", 40)
    rng, images = np.random.default_rng(0), np.repeat(np.arange(30), 5)
    p_values = []
    for _ in range(400):
        losses = rng.exponential(size=(6, 30))[:, images] + rng.normal(0, 0.1, (6, 150))
        p_values.append(compare_by_group(losses[0], losses[1:], images).p_value)
    assert np.mean(np.array(p_values) <= 0.05) == pytest.approx(0.05, abs=0.025)
    assert np.mean(p_values) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("shift", [0.5, -0.5])
def test_compare_by_group_gives_signed_difference_per_item(shift):
    rng = np.random.default_rng(0)
    counts = rng.integers(4, size=60)
    true = counts * rng.random(60)
    altered = true + counts * rng.normal(shift, 0.3, (5, 60))
    comparison = compare_by_group(true, altered, np.arange(60), counts)
    assert comparison.difference == pytest.approx((altered.sum() / 5 - true.sum()) / counts.sum())
    margin = 1.96 * 0.3 * np.sqrt((counts**2).sum() / 5) / counts.sum()
    expected = (comparison.difference - margin, comparison.difference + margin)
    assert comparison.ci95 == pytest.approx(expected, abs=margin / 4)
    assert comparison.p_value < 0.001


def test_compare_by_group_finds_no_difference_between_equal_runs():
    losses = np.random.default_rng(0).random(20)
    comparison = compare_by_group(losses, np.tile(losses, (5, 1)), np.arange(20))
    assert (comparison.difference, comparison.ci95, comparison.p_value) == (0, (0, 0), 1)
