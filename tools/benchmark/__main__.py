"""Benchmarks vgmt_jax and its baselines on the default device, and prints Markdown tables.

python -m tools.benchmark --data=multi30k --runs=runs --features=features --pictures=images
python -m tools.benchmark --data=multi30k --parts train_paper     # needs only the text
python -m tools.benchmark --data=multi30k --parts h100 host cold_start --reference=c0f3a7b

A flag such as --config.model.layers=2 applies to each stage that is trained.
"""

import argparse
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tools.benchmark import backbones, comparison, inference, latency, scaling, training
from tools.benchmark.context import BenchmarkContext
from tools.benchmark.stages import SIZES, STAGES
from tools.benchmark.timing import TableRow, format_table_row
from vgmt_jax.commands.train import parse_overrides

BENCHMARKS = {
    "cold_start": comparison.benchmark_cold_start,  # the next two reuse its compiled programs
    "train_small": training.benchmark_small_models,
    "train_paper": training.benchmark_paper_models,
    "h100": comparison.benchmark_h100,
    "host": comparison.benchmark_host,
    "translate_small": inference.benchmark_small_model,
    "translate_paper": inference.benchmark_paper_model,
    "translate_pictures": inference.benchmark_multimodal_models,
    "extract": inference.benchmark_extraction,
    "extract_grid": backbones.benchmark_backbones,
    "start": latency.benchmark_latency,
    "grow": scaling.benchmark_scaling,
    "stream": scaling.benchmark_streaming,
}


def print_table(rows: Iterable[TableRow]) -> None:
    """Prints a Markdown table, each row as soon as it is measured."""
    for index, row in enumerate(rows):
        print(format_table_row(row, with_headings=index == 0), flush=True)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="the Multi30k directory")
    parser.add_argument(
        "--runs",
        type=Path,
        default="runs",
        help="contains the work directories transformer, vtlm and imagit",
    )
    parser.add_argument(
        "--features", type=Path, default="features", help="the feature store of those runs"
    )
    parser.add_argument(
        "--pictures", type=Path, default="images", help="a directory of about 100 images"
    )
    parser.add_argument(
        "--parts", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="the benchmarks to run"
    )
    parser.add_argument("--turns", type=int, default=3, help="the number of timed rounds")
    parser.add_argument(
        "--precision", default="auto", help="the training precision (default: %(default)s)"
    )
    parser.add_argument(
        "--stages", nargs="+", choices=STAGES, default=list(STAGES), help="the stages to train"
    )
    parser.add_argument(
        "--sizes", nargs="+", choices=SIZES, default=SIZES, help="for h100, host and cold_start"
    )
    parser.add_argument(
        "--reference",
        type=Path,
        help="a checkout of commit c0f3a7b, which h100, host and cold_start also measure",
    )
    parser.add_argument(
        "--all_shapes",
        action="store_true",
        help="h100 averages over an epoch's shapes, instead of compiling only the most frequent",
    )
    parser.add_argument(
        "--skip_compiled",
        action="store_true",
        help="train_small and train_paper compare only with eager PyTorch",
    )
    return parser


def main() -> None:
    flags, config_flags = build_parser().parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        context = BenchmarkContext(
            data=flags.data,
            runs=flags.runs,
            features=flags.features,
            images=flags.pictures,
            scratch=Path(scratch),
            round_count=flags.turns,
            precision=flags.precision,
            stages=flags.stages,
            sizes=flags.sizes,
            overrides=parse_overrides(config_flags),
            reference=flags.reference,
            all_shapes=flags.all_shapes,
            skip_compiled=flags.skip_compiled,
        )
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(context.compilation_cache / "jax")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(context.compilation_cache / "torch")
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the baselines need the GPU too
        for name in flags.parts:
            print_table(BENCHMARKS[name](context))


if __name__ == "__main__":
    main()
