"""Measures the latency of the smallest requests."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tools.benchmark.context import VGMT_MODULE, BenchmarkContext
from tools.benchmark.timing import TableRow, run_in_subprocess

_REPEAT_COUNT = 5
_SENTENCE_COUNT = 200


def benchmark_latency(context: BenchmarkContext) -> Iterator[TableRow]:
    """Times one-sentence translations, `--help` and usage errors."""
    model = context.get_model_directory("transformer")
    sentences = context.read_split("val").source[:_SENTENCE_COUNT]
    input_path = context.write_lines("one.en", sentences[:1])
    translate = ["translate", f"--model={model}", f"--input={input_path}"]
    context.clear_compilation_cache()
    first_seconds = _time_command(translate, expected_status=0)
    yield _format_row("One sentence through `vgmt translate`, first run", [first_seconds])
    for title, arguments, status in (
        ("One sentence through `vgmt translate`", translate, 0),
        ("`vgmt --help`", ["--help"], 0),
        ("A mistyped flag", ["translate", "--modle=a"], 2),
        ("A mistyped config key", ["train", "--config=vtlm", "--config.sede=1"], 2),
    ):
        yield _format_row(title, [_time_command(arguments, status) for _ in range(_REPEAT_COUNT)])
    seconds = run_in_subprocess(_time_loaded_translator, model, sentences)
    yield _format_row("One sentence through a loaded `Translator`", seconds)


def _time_command(arguments: list[str], expected_status: int) -> float:
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, "-m", VGMT_MODULE, *arguments], capture_output=True)
    if process.returncode != expected_status:
        sys.exit(process.stderr.decode())
    return time.perf_counter() - start_time


def _time_loaded_translator(model: Path, sentences: list[str]) -> list[float]:
    from vgmt_jax import Translator

    translator = Translator.load(model)
    translator.translate(sentences)  # warm-up
    seconds = []
    for sentence in sentences:
        start_time = time.perf_counter()
        translator.translate([sentence])
        seconds.append(time.perf_counter() - start_time)
    return seconds


def _format_row(title: str, seconds: list[float]) -> TableRow:
    return {
        "Request": title,
        "Median, s": f"{statistics.median(seconds):.2g}",
        "Maximum, s": f"{max(seconds):.2g}",
    }
