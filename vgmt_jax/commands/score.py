"""Score raw translations against raw references.

vgmt score --hypotheses=test.out --references=test.de --language=de
"""

import argparse
import json

from vgmt_jax.commands.flags import add_scoring_flags, parse_path


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of `vgmt score` to `parser`."""
    parser.add_argument(
        "--hypotheses", type=parse_path, required=True, help="the translations, one per line"
    )
    parser.add_argument(
        "--references",
        type=parse_path,
        required=True,
        nargs="+",
        action="extend",
        help="one file for each reference set",
    )
    parser.add_argument(
        "--baseline",
        type=parse_path,
        help="another system's translations, for a paired significance test",
    )
    add_scoring_flags(parser, with_model=False)
    parser.add_argument("--language", required=True, help="the target language, such as de")
    parser.add_argument("--json", action="store_true", help="print an entry of results.json")


def run(flags: argparse.Namespace) -> None:
    """Prints the scores, as text or JSON."""
    from vgmt_jax.metrics.formatting import format_scores
    from vgmt_jax.metrics.scores import compute_scores

    scores = compute_scores(
        flags.hypotheses,
        flags.references,
        flags.language,
        baseline=flags.baseline,
        metrics=flags.metrics,
        paraphrases=flags.paraphrases,
        mlt=flags.mlt,
    )
    if flags.json:
        print(json.dumps(scores, indent=2))
    else:
        print(format_scores(scores))
        print(scores["signature"])
