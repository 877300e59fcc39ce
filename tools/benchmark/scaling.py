"""Measures each command's time and memory on a typical input, and on one ten times as large."""

import functools
import itertools
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.loopback import serve
from tools.benchmark.context import BenchmarkContext, write_random_model
from tools.benchmark.timing import Measurement, TableRow, run_in_subprocess
from vgmt_jax.text_files import read_lines

_SCALES = (1, 10)
_SENTENCE_COUNT = 1000
_IMAGE_COUNT = 30
_STREAMED_LINE_COUNT = 100_000
_MODEL_WIDTHS = {1: 160, 10: 576}  # by scale: about 6 and 60 million weights


class _Command(NamedTuple):
    title: str
    arguments: list[str]


def benchmark_scaling(context: BenchmarkContext) -> Iterator[TableRow]:
    """Runs each command at both scales, with an empty compilation cache."""

    def measure_cold_run(command: _Command) -> Measurement:
        context.clear_compilation_cache()
        return context.run_vgmt(*command.arguments)

    with serve(context.images) as (base_url, _):
        commands = [_prepare_commands(context, scale, base_url) for scale in _SCALES]
        for small, large in zip(*commands, strict=True):
            yield _format_row(small.title, measure_cold_run(small), measure_cold_run(large))


def benchmark_streaming(context: BenchmarkContext) -> Iterator[TableRow]:
    """Translates many lines, which are short so that the model's time does not dominate."""
    lines = sorted(context.read_split("val").source, key=len)[:97]
    model = context.get_model_directory("transformer")
    measurements = []
    for scale in _SCALES:
        line_count = scale * _STREAMED_LINE_COUNT
        input_path = context.write_lines("stream.en", _repeat_items(lines, line_count))
        context.clear_compilation_cache()
        flags = [f"--model={model}", f"--input={input_path}", "--beam=1"]
        measurements.append(context.run_vgmt("translate", *flags))
        translations = read_lines(context.stdout_path)
        if translations != _repeat_items(translations[: len(lines)], line_count):
            sys.exit(f"{input_path}: the translations are out of order")
    title = f"`translate --beam=1`, {_STREAMED_LINE_COUNT:,} short lines"
    yield _format_row(title, *measurements)


def _prepare_commands(context: BenchmarkContext, scale: int, base_url: str) -> Iterator[_Command]:
    """Writes each command's input and yields the command, which must run before the next."""
    directory = context.scratch / f"scale-{scale}"
    yield from _prepare_text_commands(context, directory, scale)
    yield from _prepare_model_commands(context, directory, scale)
    yield from _prepare_image_commands(context, directory, scale, base_url)


def _prepare_text_commands(
    context: BenchmarkContext, directory: Path, scale: int
) -> Iterator[_Command]:
    corpus, run = directory / "corpus", directory / "run"
    sentence_count = scale * _SENTENCE_COUNT
    shutil.copytree(context.runs / "transformer", run)
    for path in (*run.glob("translations/*"), *run.glob("references/*")):  # `report` reads them
        path.write_bytes(path.read_bytes() * scale)
    train, val = context.read_split("train"), context.read_split("val")
    for language in ("en", "de"):
        context.write_lines(corpus / f"train.{language}", train.text[language] * scale)
        context.write_lines(corpus / f"val.{language}", val.text[language])
        test_lines = _repeat_items(val.text[language], sentence_count)
        context.write_lines(corpus / f"test.{language}", test_lines)
    yield _Command(
        f"`train`, 20 steps on {len(train):,} pairs",
        [
            "train",
            "--config=transformer",
            f"--workdir={directory}/trained",
            f"--config.data.dir={corpus}",
            "--config.data.vocabulary_size=5000",
            "--config.train.max_steps=20",
            "--config.train.score_tests=0",
        ],
    )

    model_flag, data_flag = f"--model={run}/model", f"--data={corpus}"
    context.write_lines(directory / "captions/train.en", _repeat_items(val.source, sentence_count))
    score_flags = [f"--hypotheses={directory}/out.de", f"--references={corpus}/test.de"]
    for arguments in (
        ["translate", model_flag, f"--input={corpus}/test.en", f"--output={directory}/out.de"],
        ["score", *score_flags, "--language=de"],
        ["evaluate", model_flag, data_flag],
        ["analyze", model_flag, data_flag],
        ["report", str(run), data_flag, f"--output={directory}/report.html"],
        ["translate_corpus", model_flag, f"--data={directory}/captions"],
    ):
        yield _Command(f"`{arguments[0]}`, {_SENTENCE_COUNT:,} sentences", arguments)


def _prepare_model_commands(
    context: BenchmarkContext, directory: Path, scale: int
) -> Iterator[_Command]:
    width, exported = _MODEL_WIDTHS[scale], directory / "exported"
    write_model = functools.partial(write_random_model, width=width, feed_forward=4 * width)
    run_in_subprocess(write_model, context.get_model_directory("transformer"), directory / "model")
    export = ["export", f"--model={directory}/model", f"--output={exported}"]
    yield _Command("`export`, 6 million weights", export)

    context.run_vgmt(*export, "--format=vtlm", "--overwrite")
    tokens = [line.split(" ")[0] for line in read_lines(exported / "vocabulary.txt")]
    codes = context.write_lines("codes", [f"{token} </w>" for token in tokens])
    flags = [f"--checkpoint={exported}/checkpoint.pth", f"--codes={codes}"]
    yield _Command(
        "`import`, 6 million weights", ["import", *flags, f"--output={directory}/imported"]
    )


def _prepare_image_commands(
    context: BenchmarkContext, directory: Path, scale: int, base_url: str
) -> Iterator[_Command]:
    paths = _repeat_items(sorted(context.images.iterdir())[:_IMAGE_COUNT], scale * _IMAGE_COUNT)
    rows = [f"An image.\t{base_url}/{path.name}?{index}" for index, path in enumerate(paths)]
    tsv = context.write_lines(directory / "rows.tsv", rows)
    fetch = ["fetch", f"--tsv={tsv}", f"--output={directory}/fetched", "--allow_private"]
    yield _Command(f"`fetch`, {_IMAGE_COUNT} images over loopback", fetch)
    extract = ["extract", f"--images={directory}/fetched/images", f"--output={directory}/extracted"]
    yield _Command(f"`extract`, {_IMAGE_COUNT} images", extract)

    image_count, array = scale * _SENTENCE_COUNT, directory / "array.npy"
    np.lib.format.open_memmap(array, "w+", np.float32, (image_count, 36, 256)).flush()
    names = context.write_lines(directory / "names", [f"{i}.jpg" for i in range(image_count)])
    flags = [f"--input={array}", f"--names={names}", f"--output={directory}/converted"]
    yield _Command(f"`convert`, {_SENTENCE_COUNT:,} images", ["convert", *flags, "--detector=none"])


def _repeat_items[T](items: Iterable[T], count: int) -> list[T]:
    """Cycles through `items` until there are `count`."""
    return list(itertools.islice(itertools.cycle(items), count))


def _format_row(title: str, small: Measurement, large: Measurement) -> TableRow:
    return {
        "Command, input at 1x": title,
        "Seconds at 1x": f"{small.seconds:.1f}",
        "Seconds at 10x": f"{large.seconds:.1f}",
        "Peak GB at 1x": f"{small.peak_gigabytes:.1f}",
        "Peak GB at 10x": f"{large.peak_gigabytes:.1f}",
    }
