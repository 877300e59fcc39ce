import re

import pytest

from tools import check_gpu

pytestmark = pytest.mark.slow
TINY_FLAGS = ["--platform=cpu", "--precision=float32", "--stages", "NMT", "--sizes", "small"]
TINY_FLAGS += ["--skip_compiled", "--turns=1", "--steps=2", "--sentences=4"]
TINY_FLAGS += [f"--config.model.{size}" for size in ("width=16", "feed_forward=16", "layers=1")]


def test_main_reports_every_part_on_a_cpu(real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
    flags = [f"--data={real_data}/multi30k", f"--output={tmp_path}", "--timeout=6000"]
    status = check_gpu.main([*flags, *TINY_FLAGS])
    results = (tmp_path / "results.md").read_text()
    assert status == 0, results
    rate = r"[\d,.]+ ±0%"
    for pattern in (
        r"Gradients equal the CPU's: mmt \| skipped",
        r"The demo resumes and finishes \| passed, with test BLEU",
        rf"NMT, small \| {rate} \| {rate} \| failed: CUDA graphs need a CUDA device.* \| [\d.]+ \|",
        rf"small, beam 5 \| [\d.]+% \| {rate} \| {rate} \| [\d.]+ \|",
        rf"small, beam 1 \| 100.0% \| {rate} \| {rate} \| [\d.]+ \|",
    ):
        assert re.search(pattern, results), results


def test_main_reports_workers_that_pass_the_deadline(real_data, tmp_path):
    flags = [f"--data={real_data}/multi30k", f"--output={tmp_path}", "--timeout=0"]
    assert check_gpu.main([*flags, *TINY_FLAGS]) == 1
    rows = [row for row in (tmp_path / "results.md").read_text().splitlines() if "failed" in row]
    assert len(rows) == 6
    assert all("timed out" in row for row in rows)
