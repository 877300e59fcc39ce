"""Bootstrap intervals and the paired randomization test, on per-sentence statistics.

Both are seeded, take time linear in the number of sentences, and hold one chunk of random draws
at a time.
"""

from collections.abc import Callable

import numpy as np

BOOTSTRAP_SAMPLES = 1000
RANDOMIZATION_TRIALS = 9999  # with the observed assignment, p-values are multiples of 0.0001
_SEED = 12345  # sacreBLEU's, so that the bootstrap draws the same samples as its `--confidence`
_CHUNK_ELEMENTS = 2**20
_TIE_TOLERANCE = 1e-9  # equal differences can differ by floating-point rounding

type Estimator = Callable[[np.ndarray], np.ndarray]  # summed statistics to values, batched


def sum_by_group(statistics: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Sums [num_sentences, ...] over equal labels in `groups`, to [num_groups, ...]."""
    labels, indices = np.unique(groups, return_inverse=True)
    sums = np.zeros((len(labels), *statistics.shape[1:]))
    np.add.at(sums, indices, statistics)
    return sums


def compute_bootstrap_interval(statistics: np.ndarray, estimator: Estimator) -> tuple[float, float]:
    """Returns the 95% percentile interval of `estimator` under resampling of sentences.

    Args:
        statistics: [num_sentences, ...]. All systems along a further axis share each sample,
            which makes it the paired bootstrap (Koehn 2004).
        estimator: Maps sums over sentences [num_samples, ...] to [num_samples].

    Returns:
        The (low, high) bounds.
    """
    sentence_count = len(statistics)
    rng = np.random.default_rng(_SEED)
    flattened = statistics.reshape(sentence_count, -1)
    totals = np.empty((BOOTSTRAP_SAMPLES, flattened.shape[1]))
    for sample in totals:
        indices = rng.integers(sentence_count, size=sentence_count)
        sample[:] = np.bincount(indices, minlength=sentence_count).astype(np.float64) @ flattened
    estimates = np.sort(estimator(totals.reshape(-1, *statistics.shape[1:])))
    tail_count = BOOTSTRAP_SAMPLES // 40
    return float(estimates[tail_count]), float(estimates[-tail_count - 1])


def compute_p_value(statistics: np.ndarray, estimator: Estimator) -> float:
    """Two-sided paired approximate randomization (Noreen 1989; Riezler and Maxwell 2005).

    Each trial permutes each sentence's outputs among the systems by an independent, uniform cyclic
    shift; with two systems, that is a swap with probability 1/2. The shifts form a group, so the
    test is valid whenever the systems are exchangeable within each sentence.

    Args:
        statistics: [num_sentences, num_systems, num_statistics].
        estimator: Maps sums over sentences [..., num_systems, num_statistics] to a signed
            difference [...].

    Returns:
        The fraction of assignments, the observed one included, whose absolute difference is at
        least the observed one.
    """
    system_count = statistics.shape[1]
    rng = np.random.default_rng(_SEED)
    observed_totals = statistics.sum(axis=0)
    totals = np.tile(observed_totals, (RANDOMIZATION_TRIALS, 1, 1))
    differing = statistics[(statistics != statistics[:, :1]).any(axis=(1, 2))]
    chunk_size = _CHUNK_ELEMENTS // RANDOMIZATION_TRIALS
    for start in range(0, len(differing), chunk_size):
        chunk = differing[start : start + chunk_size]
        shifts = rng.integers(
            system_count, size=(RANDOMIZATION_TRIALS, len(chunk)), dtype=np.uint16
        )
        for shift in range(1, system_count):
            delta = np.roll(chunk, shift, axis=1) - chunk
            totals += np.tensordot((shifts == shift).astype(np.float64), delta, axes=1)
    is_extreme = np.abs(estimator(totals)) >= np.abs(estimator(observed_totals)) - _TIE_TOLERANCE
    return (1 + int(is_extreme.sum())) / (1 + RANDOMIZATION_TRIALS)
