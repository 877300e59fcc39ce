"""Translate and score a corpus's test sets.

vgmt evaluate --model=runs/a/model --data=multi30k --features=features
"""

import argparse
import json

from vgmt_jax.commands.flags import (
    add_distributed_flags,
    add_scoring_flags,
    add_translator_flags,
    parse_path,
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_translator_flags(parser)
    add_scoring_flags(parser)
    parser.add_argument(
        "--data", type=parse_path, required=True, help="Multi30k, or a corpus directory"
    )
    parser.add_argument("--splits", help="such as val,test_2016_flickr (default: all test sets)")
    parser.add_argument("--json", action="store_true", help="print in the format of results.json")
    add_distributed_flags(parser)


def run(flags: argparse.Namespace) -> None:
    from vgmt_jax.experiment.evaluate import evaluate
    from vgmt_jax.metrics.formatting import format_scores

    results = evaluate(
        flags.model,
        flags.data,
        flags.features,
        splits=flags.splits,
        missing_images=flags.missing_images,
        beam=flags.beam,
        length_penalty=flags.length_penalty,
        precision=flags.precision,
        guidance=flags.guidance,
        metrics=flags.metrics,
        paraphrases=flags.paraphrases,
        mlt=flags.mlt,
        commute=flags.commute,
    )
    if flags.json:
        print(json.dumps(results, indent=2))
        return
    for name, scores in results.items():
        print(f"{name}: {format_scores(scores)}")
