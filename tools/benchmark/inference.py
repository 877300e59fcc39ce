"""Benchmarks translation and feature extraction against baselines, process startup included."""

import functools
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tools.benchmark.context import VGMT_MODULE, BenchmarkContext, write_random_model
from tools.benchmark.timing import (
    Measurement,
    TableRow,
    Timing,
    measure_in_rounds,
    measure_module,
    run_in_subprocess,
)
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.text_files import read_lines
from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer

_BASELINE_TRANSLATE_MODULE = "tools.translate_export"
_BASELINE_DETECT_MODULE = "tools.benchmark.baseline.detect"
_SENTENCE_COUNT = 1000
OUTPUT_LENGTH = 19  # tokens, for the paper-size model
_MIN_AGREEMENT = 0.8  # the beam searches have different stopping rules, and int8 rounds


def benchmark_small_model(context: BenchmarkContext) -> Iterator[TableRow]:
    """Translates the training set with the text-only model, against CTranslate2."""
    model = context.get_model_directory("transformer")
    input_path = context.write_lines("all.en", context.read_split("train").source)
    exported = context.export_model(model, "ctranslate2")
    compare = functools.partial(_compare_translation, context, model, exported, input_path)
    for beam in (5, 1):
        yield compare(f"Small, beam {beam}; CTranslate2", shared_flags=[f"--beam={beam}"])
    yield compare(
        "Small, beam 5, bfloat16; CTranslate2 in int8",
        vgmt_flags=["--precision=bfloat16"],
        baseline_flags=["--precision=int8", "--batch=32"],
    )


def benchmark_paper_model(context: BenchmarkContext) -> Iterator[TableRow]:
    """Translates with a paper-size model of random weights, against CTranslate2.

    The model's `max_positions` makes both implementations generate exactly the same length.
    """
    template, model = context.get_model_directory("transformer"), context.scratch / "paper/model"
    write_model = functools.partial(write_random_model, max_positions=OUTPUT_LENGTH + 1)
    run_in_subprocess(write_model, template, model)
    tokenizer = SentencePieceTokenizer.load(template / "vocabulary.model")
    short_sentences = select_short_sentences(context.read_split("train").source, tokenizer)
    input_path = context.write_lines("short.en", short_sentences[:_SENTENCE_COUNT])
    exported = context.export_model(model, "ctranslate2")
    compare = functools.partial(_compare_translation, context, model, exported, input_path)
    for beam in (5, 1):
        yield compare(
            f"Paper size, beam {beam}; CTranslate2",
            shared_flags=[f"--beam={beam}"],
            baseline_flags=[f"--longest={OUTPUT_LENGTH}", f"--batch={max(64, 256 // beam)}"],
        )


def benchmark_multimodal_models(context: BenchmarkContext) -> Iterator[TableRow]:
    """Translates with the MMT and ImagiT models, against their Transformers exports."""
    split = context.read_split("train", with_images=True)
    input_path = context.write_lines("multimodal.en", split.source[:_SENTENCE_COUNT])
    names = [split.store.names[index] for index in split.image_indices[:_SENTENCE_COUNT]]
    names_path = context.write_lines("multimodal.images", names)
    image_flags = [f"--images={names_path}", f"--features={context.features}"]
    for label, run_name, flags in (("With regions", "vtlm", image_flags), ("ImagiT", "imagit", [])):
        model = context.get_model_directory(run_name)
        exported = context.export_model(model, "transformers")
        title = f"{label}, beam 5; Transformers"
        yield _compare_translation(context, model, exported, input_path, title, shared_flags=flags)


def benchmark_extraction(context: BenchmarkContext) -> Iterator[TableRow]:
    """Runs `vgmt extract` against Transformers' object detection example."""
    store_directory, baseline_output = context.scratch / "extracted", context.scratch / "classes"

    def run_extract() -> Measurement:
        shutil.rmtree(store_directory, ignore_errors=True)
        flags = [f"--images={context.images}", f"--output={store_directory}"]
        return context.run_vgmt("extract", *flags)

    def run_baseline() -> Measurement:
        return measure_module([_BASELINE_DETECT_MODULE, context.images], baseline_output)

    timings = measure_in_rounds([run_extract, run_baseline], context.round_count)
    store = FeatureStore(store_directory)
    top_labels = store.lookup([store.find(name) for name in sorted(store.names)]).labels[:, 0]
    lines = [str(label) for label in top_labels]
    yield _format_row("Images; Transformers", timings, lines, read_lines(baseline_output))


def select_short_sentences(sentences: list[str], tokenizer: SentencePieceTokenizer) -> list[str]:
    """Returns the English sentences that a random model translates to `OUTPUT_LENGTH` tokens."""
    pairs = zip(sentences, tokenizer.encode(sentences, "en"), strict=True)
    return [sentence for sentence, token_ids in pairs if 5 <= len(token_ids) < OUTPUT_LENGTH]


def _compare_translation(
    context: BenchmarkContext,
    model: Path,
    exported: Path,
    input_path: Path,
    title: str,
    *,
    shared_flags: Sequence[str] = (),
    vgmt_flags: Sequence[str] = (),
    baseline_flags: Sequence[str] = (),
) -> TableRow:
    command = [VGMT_MODULE, "translate", f"--model={model}", f"--input={input_path}", *vgmt_flags]
    baseline_command = [_BASELINE_TRANSLATE_MODULE, exported, input_path, *baseline_flags]
    output, baseline_output = context.scratch / "vgmt", context.scratch / "baseline"
    runs = [
        functools.partial(measure_module, [*command, *shared_flags], output),
        functools.partial(measure_module, [*baseline_command, *shared_flags], baseline_output),
    ]
    context.clear_compilation_cache()
    timings = measure_in_rounds(runs, context.round_count)
    return _format_row(title, timings, read_lines(output), read_lines(baseline_output))


def _format_row(
    title: str, timings: list[Timing], lines: list[str], baseline_lines: list[str]
) -> TableRow:
    """Exits if the outputs differ too much for the times to be comparable."""
    agreement = np.mean([a == b for a, b in zip(lines, baseline_lines, strict=True)])
    if agreement < _MIN_AGREEMENT:
        sys.exit(
            f"{title}: {agreement:.0%} of the outputs equal the baseline's; "
            f"expected at least {_MIN_AGREEMENT:.0%}"
        )
    vgmt, baseline = timings
    return {
        "Workload; baseline": title,
        "Items": f"{len(lines):,}",
        "vgmt_jax, items/s": vgmt.format_throughput(len(lines)),
        "Baseline, items/s": baseline.format_throughput(len(lines)),
        "Speedup": f"{vgmt.compute_speedup(baseline):.2f}",
        "First run, s": f"{vgmt.warmup_seconds:.0f} / {baseline.warmup_seconds:.0f}",
        "Peak GB": f"{vgmt.peak_gigabytes:.1f} / {baseline.peak_gigabytes:.1f}",
        "Agreement": f"{agreement:.1%}",
    }
