"""Translate raw text, one line out for each line in.

echo "A dog runs." | vgmt translate --model=runs/a/model
vgmt translate --model=runs/a/model --input=test.en --images=test.images --features=features
vgmt translate --model=runs/a/model --input=test.en --nbest=3
vgmt translate --model=runs/a/model --model=runs/b/model --input=test.en
"""

import argparse
import contextlib
import functools
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from vgmt_jax.commands.flags import (
    add_translator_flags,
    load_translator,
    parse_path,
    parse_positive_int,
)
from vgmt_jax.output_safety import check_output_is_not_input
from vgmt_jax.registry import has_plugins
from vgmt_jax.storage import open_atomically
from vgmt_jax.text_files import align_lines, encode_lines, open_bytes, read_chunks, read_lines

if TYPE_CHECKING:
    from vgmt_jax import Translator
    from vgmt_jax.data.splits import Split


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of `vgmt translate`."""
    add_translator_flags(parser)
    parser.add_argument("--input", type=parse_path, help="plain or gzip (default: standard input)")
    parser.add_argument("--output", type=parse_path, help="default: standard output")
    parser.add_argument(
        "--images",
        type=parse_path,
        help="a file with each line's image: a name in --features, which may also be a directory "
        "of images, or else a path",
    )
    output_modes = parser.add_mutually_exclusive_group()
    output_modes.add_argument(
        "--nbest",
        type=parse_positive_int,
        help="write this many translations per line, each as line number, score and text",
    )
    output_modes.add_argument(
        "--given", type=parse_path, help="write the scores of these translations"
    )


def run(flags: argparse.Namespace) -> None:
    """Runs `vgmt translate`."""
    from vgmt_jax.trace_cache import enable_trace_cache

    with contextlib.ExitStack() as stack:
        if not flags.plugin and not has_plugins():
            stack.enter_context(enable_trace_cache())
        translator = load_translator(flags)
        source = stack.enter_context(open_bytes(flags.input)) if flags.input else sys.stdin.buffer
        output: BinaryIO = sys.stdout.buffer
        if flags.output:
            output = stack.enter_context(open_atomically(flags.output))
        for split, given in _read_inputs(translator, cast(io.BufferedIOBase, source), flags):
            output.write(encode_lines(_compute_output_lines(translator, split, given, flags.nbest)))
            output.flush()


def _read_inputs(
    translator: Translator, source: io.BufferedIOBase, flags: argparse.Namespace
) -> Iterator[tuple[Split, list[str] | None]]:
    """Yields chunks of the input as they arrive, each with its lines of --given.

    With --images or --given there is one chunk, since the line counts must be checked first.
    """
    origin = flags.input or "standard input"
    images_path = flags.images if translator.model.sees_pictures else None
    make_split = functools.partial(
        translator.make_split,
        features=flags.features,
        missing=flags.missing_images,
        origins=(origin, images_path),
    )
    if images_path or flags.given:
        sentences = [line for chunk in read_chunks(source, origin) for line in chunk]
        lines_by_path = {path: read_lines(path) for path in (images_path, flags.given) if path}
        align_lines([sentences, *lines_by_path.values()], [origin, *lines_by_path])
        if images_path:  # a line may be the path of an image
            image_paths = [Path(line) for line in lines_by_path[images_path] if line]
            check_output_is_not_input(flags.output, *image_paths)
        # Aligned files may still differ in their trailing blank lines.
        count = len(sentences)
        padded = {path: (lines + [""] * count)[:count] for path, lines in lines_by_path.items()}
        yield make_split(sentences, padded.get(images_path)), padded.get(flags.given)
        return
    make_split([])  # reports missing --images now, not after the first line arrives
    line_count = 0
    for chunk in read_chunks(source, origin):
        yield make_split(chunk, first_line=line_count + 1), None
        line_count += len(chunk)


def _compute_output_lines(
    translator: Translator, split: Split, given: list[str] | None, nbest: int | None
) -> list[str]:
    if given is not None:
        scores = translator.score_split(split, given)
        return ["" if score is None else f"{score:.4f}" for score in scores]
    if nbest is None:
        return translator.translate_split(split)
    return [
        f"{line}\t{score:.4f}\t{text}"
        for line, candidates in zip(
            split.line_numbers, translator.nbest_split(split, nbest), strict=True
        )
        for text, score in candidates
    ]
