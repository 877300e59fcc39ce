"""Download the images of a TSV file of captions and URLs into a corpus directory.

Rows whose download fails are counted and left out. Repeat the command to resume.

  vgmt fetch --tsv=Train_GCC-training.tsv --output=corpus
  vgmt fetch --tsv=tfds:conceptual_captions --split=val --output=corpus
"""

import argparse

from vgmt_jax.commands.flags import add_image_size_flag, parse_path, parse_positive_int


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tsv", required=True, help="a file of lines CAPTION<tab>URL")
    parser.add_argument("--output", type=parse_path, required=True, help="a corpus directory")
    parser.add_argument(
        "--split", default="train", help="train, val or test* (default: %(default)s)"
    )
    parser.add_argument(
        "--language", default="en", help="the language of the captions (default: %(default)s)"
    )
    add_image_size_flag(parser)
    for flag, default, description in (
        ("--seconds", 20, "the timeout of one download attempt"),
        ("--megabytes", 20, "the maximum size of one download"),
        ("--connections", 64, "the maximum number of concurrent downloads"),
    ):
        parser.add_argument(
            flag,
            type=parse_positive_int,
            default=default,
            help=f"{description} (default: %(default)s)",
        )
    parser.add_argument("--retry", action="store_true", help="download the failed rows again")
    parser.add_argument(
        "--allow_private",
        action="store_true",
        help="also connect to loopback and private network addresses",
    )


def run(flags: argparse.Namespace) -> None:
    from vgmt_jax.corpus_tools.fetch import fetch_corpus, format_status_counts

    counts = fetch_corpus(
        flags.tsv,
        flags.output,
        split=flags.split,
        language=flags.language,
        max_side=flags.max_side,
        seconds=flags.seconds,
        megabytes=flags.megabytes,
        connections=flags.connections,
        retry=flags.retry,
        allow_private=flags.allow_private,
    )
    print(f"{counts.total()} rows: {format_status_counts(counts)}")
