"""The base class of the analyses' results."""

import msgspec

from vgmt_jax.metrics.differences import Comparison, get_comparison

type Interval = tuple[float, float]


class Result(msgspec.Struct, frozen=True, omit_defaults=True):
    """A record in `analysis/*.json`. `field(name=...)` gives a stored key that differs.

    A paired comparison is stored as three fields: `<prefix>_difference`,
    `<prefix>_difference_ci95` and `<prefix>_p_value`.
    """

    def get_comparison(self, prefix: str) -> Comparison | None:
        """Returns the comparison stored under `prefix`, or None if there is none.

        Format version 1 has p-values but no differences, so its uncalibrated p-values are never
        returned.
        """
        return get_comparison(msgspec.to_builtins(self), prefix)
