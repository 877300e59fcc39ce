"""Run every analysis that applies to a model, and report whether it uses the image.

The results for a model in a work directory are saved there, for `vgmt report`.

  vgmt analyze --model=runs/a/model --data=multi30k --features=features
"""

import argparse

from vgmt_jax.commands.flags import add_analysis_flags, add_image_flags, parse_path


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=parse_path, required=True, help="a model directory")
    add_image_flags(parser)
    parser.add_argument(
        "--data", type=parse_path, required=True, help="Multi30k, or a corpus directory"
    )
    add_analysis_flags(parser)
    parser.add_argument("--output", type=parse_path, help="a JSON file for all results")


def run(flags: argparse.Namespace) -> None:
    from vgmt_jax.analysis.formatting import format_analysis
    from vgmt_jax.analysis.request import select_options
    from vgmt_jax.report.analyze import analyze

    analysis = analyze(flags.model, output=flags.output, **select_options(vars(flags)))
    print(format_analysis(analysis))
