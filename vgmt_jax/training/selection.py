"""The validation metric that selects the best variables."""

from collections.abc import Mapping
from typing import NamedTuple


class SelectionMetric(NamedTuple):
    """The name of a validation metric, and its direction."""

    name: str
    higher_is_better: bool

    def is_improvement(self, new: Mapping[str, float], old: Mapping[str, float] | None) -> bool:
        """Whether `new` is at least as good as `old`, which is None before any validation."""
        if old is None:
            return True
        if self.higher_is_better:
            return new[self.name] >= old[self.name]
        return new[self.name] <= old[self.name]
