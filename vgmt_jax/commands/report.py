"""Compare runs on one HTML page that works offline.

The first run is the baseline. A model without a current analysis is analyzed on its run's data,
unless flags override that.

  vgmt report runs/a runs/b --output=report.html --images=flickr30k-images
"""

import argparse
from pathlib import Path

from vgmt_jax.commands.flags import add_analysis_flags, parse_path


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=parse_path, nargs="+", help="work directories")
    parser.add_argument(
        "--output", type=parse_path, default=Path("report.html"), help="default: %(default)s"
    )
    parser.add_argument("--images", type=parse_path, help="the image directory, to show images")
    parser.add_argument("--data", type=parse_path, help="the corpus, if it has moved")
    parser.add_argument("--features", type=parse_path, help="the feature store, if it has moved")
    add_analysis_flags(parser)


def run(flags: argparse.Namespace) -> None:
    from vgmt_jax.analysis.request import select_options
    from vgmt_jax.report.write import write_report

    options = select_options(vars(flags))
    for reported_run in write_report(flags.runs, flags.output, images=flags.images, **options):
        print(f"{reported_run.name} {reported_run.analysis.verdict}.")
    print(f"The report is in {flags.output}")
