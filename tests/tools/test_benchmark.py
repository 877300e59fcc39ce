import os
import sys

import pytest

from tools.benchmark import __main__ as benchmark
from tools.benchmark.stages import STAGES
from tools.benchmark.timing import Measurement, Timing, measure_in_rounds
from tools.benchmark.training_job import WorkloadSpec
from tools.benchmark.workload import Workload

TINY_MODEL = {"model.width": 32, "model.feed_forward": 32, "model.layers": 2}


def test_measure_in_rounds_alternates_runs_and_separates_warmup():
    clock = iter(range(1, 7))
    vgmt, baseline = measure_in_rounds([lambda: Measurement(next(clock), 0.5)] * 2, round_count=2)
    assert (vgmt, baseline) == (Timing(1, [3, 5], 0.5), Timing(2, [4, 6], 0.5))
    assert vgmt.format_throughput(1000) == "250 ±25%"
    assert vgmt.compute_speedup(baseline) == pytest.approx((4 / 3 + 6 / 5) / 2)


def test_main_passes_flags_to_selected_benchmark(monkeypatch, capsys):
    def describe_context(context):
        yield {"Images": str(context.images), "Rounds": str(context.round_count)}

    monkeypatch.setitem(benchmark.BENCHMARKS, "extract", describe_context)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    flags = ["--data=multi30k", "--pictures=flickr", "--turns=7", "--parts", "extract"]
    monkeypatch.setattr(sys, "argv", ["benchmark", *flags])
    benchmark.main()
    assert capsys.readouterr().out == "\n| Images | Rounds |\n|---|---|\n| flickr | 7 |\n"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "variant"), [("vTLM", ""), ("MMT", ":paper"), ("ImagiT", "")])
def test_baseline_matches_jax_losses_and_gradient_norm(name, variant, real_data, tmp_path):
    """The benchmark relies on this, and does not compare the two implementations itself."""
    from tools.benchmark.baseline.trainer import Trainer

    config, stage = STAGES[name]
    data = real_data / "multi30k"
    workload = Workload(
        WorkloadSpec(config + variant, stage, "float32", data, tmp_path, TINY_MODEL)
    )
    expected, job = workload.evaluate_step(), workload.build_baseline_job()
    for fused in (True, False):
        result = Trainer(job, fused=fused, dropout=False).evaluate_step(job.batches[0])
        expected_losses = {name: expected.losses[name] for name in result.losses}
        assert result.losses == pytest.approx(expected_losses, rel=2e-3)
        assert result.gradient_norm == pytest.approx(expected.gradient_norm, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_float32_muon_matches_pytorch_within_bfloat16_rounding(shape):
    import torch

    from tools.benchmark.baseline.muon import Float32Muon

    grads = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    params = []
    for optimizer_type in (Float32Muon, torch.optim.Muon):
        params.append(torch.nn.Parameter(torch.ones(shape)))
        optimizer = optimizer_type(params[-1:], 0.1, weight_decay=0.05)
        for grad in grads:
            params[-1].grad = grad.clone()
            optimizer.step()
    assert (params[0] - params[1]).norm() < 0.05 * (params[1] - 1).norm()
