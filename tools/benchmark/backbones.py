"""Benchmarks grid feature extraction against Transformers' example loop, startup included."""

import shutil
from collections.abc import Iterator

import numpy as np

from tools.benchmark.context import BenchmarkContext
from tools.benchmark.timing import Measurement, TableRow, measure_in_rounds, measure_module
from vgmt_jax.data.feature_store import FeatureStore

_BASELINE_MODULE = "tools.benchmark.baseline.encode"
# Each grid divides the model's patches per side, so that both implementations pool alike.
_GRIDS = {"google/siglip-base-patch16-224": 7, "facebook/dinov2-small": 4}


def benchmark_backbones(context: BenchmarkContext) -> Iterator[TableRow]:
    """Runs `vgmt extract --grid` against a loop that encodes one image at a time."""
    for model_name, grid in _GRIDS.items():
        yield _compare_extraction(context, model_name, grid)


def _compare_extraction(context: BenchmarkContext, model_name: str, grid: int) -> TableRow:
    store_directory, baseline_output = context.scratch / "grid", context.scratch / "grid.npy"

    def run_extract() -> Measurement:
        shutil.rmtree(store_directory, ignore_errors=True)
        paths = [f"--images={context.images}", f"--output={store_directory}"]
        return context.run_vgmt("extract", *paths, f"--model={model_name}", f"--grid={grid}")

    def run_baseline() -> Measurement:
        arguments = [_BASELINE_MODULE, model_name, grid, context.images, baseline_output]
        return measure_module(arguments, context.stdout_path)

    vgmt, baseline = measure_in_rounds([run_extract, run_baseline], context.round_count)
    store = FeatureStore(store_directory)
    features = store.lookup(store.index.find(sorted(store.names))).features.astype(np.float32)
    expected = np.load(baseline_output)
    norms = np.linalg.norm(features, axis=-1) * np.linalg.norm(expected, axis=-1)
    return {
        "Backbone, grid": f"{model_name}, {grid}",
        "Images": f"{len(features):,}",
        "vgmt_jax, images/s": vgmt.format_throughput(len(features)),
        "Transformers, images/s": baseline.format_throughput(len(features)),
        "Speedup": f"{vgmt.compute_speedup(baseline):.2f}",
        "Peak GB": f"{vgmt.peak_gigabytes:.1f} / {baseline.peak_gigabytes:.1f}",
        "Mean cosine": f"{(np.vecdot(features, expected) / norms).mean():.4f}",
    }
