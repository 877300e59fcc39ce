"""Compiles every architecture for an H100 with no GPU, so that a break on CUDA fails here."""

import pytest

from tests.tools import h100_worker
from tools.benchmark.worker import Worker
from vgmt_jax.registry import ARCHITECTURES


@pytest.mark.slow
def test_train_step_and_search_of_each_architecture_compile_for_h100(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
    names = ARCHITECTURES.list_names()
    names = [name for name in names if ARCHITECTURES.get(name).__module__.startswith("vgmt_jax.")]
    with Worker(tmp_path / "worker", h100_worker.compile_all, names, corpus, tmp_path) as worker:
        costs = worker.get_result(timeout=1200)
    expected = {(name, program) for name in names for program in ("train", "search")}
    assert costs.keys() == expected - {("masked_lm", "search")}
    assert all(cost.kernel_count > 20 and cost.traffic_bytes > 0 for cost in costs.values())
