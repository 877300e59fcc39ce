"""Translate each split of a corpus directory, to make it parallel.

--model is a text-only model directory or a Hugging Face model. Repeat the command to resume.

  vgmt translate_corpus --data=corpus --model=facebook/wmt19-en-de
"""

import argparse

from vgmt_jax.commands.flags import parse_path, parse_positive_int


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=parse_path, required=True, help="a corpus directory")
    parser.add_argument("--model", required=True, help="a model directory, or a Hugging Face name")
    parser.add_argument("--source", default="en", help="the source language (default: %(default)s)")
    parser.add_argument("--target", default="de", help="the target language (default: %(default)s)")
    parser.add_argument(
        "--beam", type=parse_positive_int, help="the beam size; 1 is greedy (default: the model's)"
    )


def run(flags: argparse.Namespace) -> None:
    from vgmt_jax.corpus_tools.translate_corpus import translate_corpus

    translate_corpus(
        flags.data, flags.model, source=flags.source, target=flags.target, beam=flags.beam
    )
