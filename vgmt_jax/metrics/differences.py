"""Paired differences between two systems or conditions, with their intervals and p-values."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from vgmt_jax.metrics import significance


class Comparison(msgspec.Struct, frozen=True):
    """A system against a baseline on one metric.

    Attributes:
        difference: The system's score minus the baseline's.
        ci95: The (low, high) bounds of the 95% paired bootstrap interval of `difference`.
        p_value: The two-sided p-value of the paired approximate randomization test.
    """

    difference: float
    ci95: tuple[float, float]
    p_value: float


def compare_by_group(
    true: np.ndarray, altered: np.ndarray, groups: np.ndarray, counts: np.ndarray | None = None
) -> Comparison:
    """Compares the mean of a per-sentence value in the altered runs with that in the true run.

    The captions of one image change together, so the unit of resampling is the group. The
    two-sided randomization test redraws which of a group's runs is the true one, which assumes
    no symmetry of the differences. The interval is a percentile bootstrap over groups.

    Args:
        true: [num_sentences], each sentence's total.
        altered: [num_runs, num_sentences], the same in each altered run.
        groups: [num_sentences], an integer label, such as the image index.
        counts: [num_sentences], the number of items in each total; 1 by default. Not all are 0.

    Returns:
        A comparison whose difference is altered minus true, per item.
    """
    counts = np.ones(len(true)) if counts is None else counts
    totals = np.column_stack([true, *altered]).astype(float)
    # [num_sentences, 1 + num_runs, 2]: each total, and its count
    statistics = np.stack(np.broadcast_arrays(totals, counts[:, None]), axis=-1)
    statistics = significance.sum_by_group(statistics[counts > 0], groups[counts > 0])

    def compute_difference(sums: np.ndarray) -> np.ndarray:
        means = sums[..., 0] / sums[..., 1]
        return (means[..., 1:] - means[..., :1]).mean(axis=-1)

    return Comparison(
        difference=float(compute_difference(statistics.sum(axis=0))),
        ci95=significance.compute_bootstrap_interval(statistics, compute_difference),
        p_value=significance.compute_p_value(statistics, compute_difference),
    )


def reverse_comparison(comparison: Comparison) -> Comparison:
    """Returns the same comparison with the baseline and the system exchanged."""
    low, high = comparison.ci95
    # Unlike negation, subtraction from 0 never gives -0.0.
    return Comparison(0 - comparison.difference, (0 - high, 0 - low), comparison.p_value)


def serialize_comparison(prefix: str, comparison: Comparison) -> dict[str, Any]:
    """Returns `<prefix>_difference`, `<prefix>_difference_ci95` and `<prefix>_p_value`."""
    return {
        f"{prefix}_difference": round(comparison.difference, 6),
        f"{prefix}_difference_ci95": [round(bound, 6) for bound in comparison.ci95],
        f"{prefix}_p_value": round(comparison.p_value, 6),
    }


def get_comparison(scores: Mapping[str, Any], prefix: str) -> Comparison | None:
    """Inverts `serialize_comparison`; returns None if `scores` has no such comparison."""
    if f"{prefix}_difference" not in scores:
        return None
    low, high = scores[f"{prefix}_difference_ci95"]
    return Comparison(scores[f"{prefix}_difference"], (low, high), scores[f"{prefix}_p_value"])


def format_difference(comparison: Comparison, digits: int) -> str:
    """Returns the signed difference and its interval, such as `+0.5 [-0.1, +1.2]`."""
    low, high = comparison.ci95
    return f"{comparison.difference:+.{digits}f} [{low:+.{digits}f}, {high:+.{digits}f}]"
