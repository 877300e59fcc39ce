"""Flags that several commands share."""

import argparse
import io
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from vgmt_jax.data.public_corpora import get_cache_directory, is_tfds_name
from vgmt_jax.errors import UserError
from vgmt_jax.paths import as_path

if TYPE_CHECKING:
    from vgmt_jax import Translator

# Flags of type `str` whose value may be a path. Flags of type `parse_path` need no entry.
_STRING_PATH_FLAGS = (
    "model",
    "tsv",
    "paraphrases",
    "mlt",
    "commute",
    "masking",
    "entities",
    "words",
    "plugin",
)


def parse_positive_int(text: str) -> int:
    """Parses a flag's value as an integer of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_names(text: str) -> tuple[str, ...]:
    """Parses a flag's value as a comma-separated list."""
    return tuple(filter(None, text.split(",")))


def parse_path(text: str) -> Path:
    """Parses a flag's value as a local path or a bucket URL."""
    try:
        return as_path(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def get_input_paths(flags: argparse.Namespace) -> list[Path]:
    """Returns every path of the command line but --output, and standard input if it is read."""
    paths = []
    for name, value in vars(flags).items():
        for item in value if isinstance(value, list) else [value]:
            if name == "output" or not item:
                continue
            if is_tfds_name(item):
                paths.append(get_cache_directory())
            elif hasattr(item, "joinpath") or name in _STRING_PATH_FLAGS:  # Path or UPath
                paths.append(as_path(item))
    if "input" in flags and flags.input is None:
        paths.append(Path("/dev/stdin"))
    return paths


def add_image_size_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max_side",
        type=parse_positive_int,
        default=800,
        help="larger images are resized to this many pixels (default: %(default)s)",
    )


def add_distributed_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("on several hosts, each of which runs this same command")
    group.add_argument("--coordinator", help="process 0's HOST:PORT, or auto for TPUs and Slurm")
    group.add_argument("--processes", type=parse_positive_int, help="the number of processes")
    group.add_argument("--process", type=int, help="this process's index, from 0")


def initialize_distributed(flags: argparse.Namespace) -> None:
    """Connects the processes of a multi-host run, and silences all but the main one."""
    settings = (flags.coordinator, flags.processes, flags.process)
    if settings == (None, None, None):
        return
    if flags.coordinator != "auto" and (
        None in settings or not 0 <= flags.process < flags.processes
    ):
        raise UserError("give --coordinator=HOST:PORT, --processes=N and --process=0 to N-1")
    from vgmt_jax import distributed

    distributed.initialize(*settings)
    if not distributed.is_main_process():
        logging.getLogger("vgmt_jax").setLevel(logging.ERROR)
        sys.stdout = io.StringIO()


def add_image_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--features", type=parse_path, help="a feature store, if the model sees images"
    )
    parser.add_argument(
        "--missing_images",
        choices=("error", "skip", "text_only"),
        default="error",
        help="what to do with a sentence that has no image (default: error)",
    )


def add_translator_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        type=parse_path,
        required=True,
        action="append",
        help="a model directory; repeat the flag for an ensemble",
    )
    add_image_flags(parser)
    parser.add_argument(
        "--beam", type=parse_positive_int, help="1 is greedy (default: the model's own)"
    )
    parser.add_argument(
        "--length_penalty", type=float, help="more gives longer output (default: the model's own)"
    )
    parser.add_argument(
        "--precision",
        choices=("float32", "bfloat16"),
        default="float32",
        help="bfloat16 is faster on accelerators and on processors that support it",
    )
    parser.add_argument(
        "--guidance",
        type=float,
        default=1.0,
        help="the image's weight: 0 ignores it, and more than 1 amplifies it (default: 1)",
    )


def load_translator(flags: argparse.Namespace) -> Translator:
    """Loads the models that the flags of `add_translator_flags` name."""
    from vgmt_jax import Translator

    return Translator.load(
        *flags.model,
        beam=flags.beam,
        length_penalty=flags.length_penalty,
        precision=flags.precision,
        guidance=flags.guidance,
    )


def add_scoring_flags(parser: argparse.ArgumentParser, *, with_model: bool = True) -> None:
    parser.add_argument(
        "--metrics", type=parse_names, default=(), help="further metrics, such as ter,chrf++"
    )
    parser.add_argument("--paraphrases", default="", help="METEOR's table for the target language")
    parser.add_argument("--mlt", default="", help="ambiguous words: a file, or a directory of them")
    if with_model:
        parser.add_argument("--commute", default="", help="a directory of contrastive pairs")


def add_analysis_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", default="", help="such as val (default: the first test set)")
    parser.add_argument(
        "--pool", default="", help="further splits for the verdict's wrong-image test, such as val"
    )
    add_scoring_flags(parser)
    parser.add_argument("--masking", default="", help="a directory of color and entity positions")
    parser.add_argument(
        "--entities", default="", help="a directory of Flickr30k Entities sentences"
    )
    parser.add_argument("--words", default="", help="a list of the words that are entities")
    parser.add_argument(
        "--line", type=parse_positive_int, default=0, help="the sentence to show attention for"
    )
    parser.add_argument("--word", default="", help="source words to show attention from, as a,b")
