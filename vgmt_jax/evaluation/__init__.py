"""Loading, translating and scoring test sets, for `train`, `evaluate` and `analyze`."""
