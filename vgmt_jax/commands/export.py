"""Write a model for PyTorch or CTranslate2, to run without JAX.

vgmt export --model=runs/a/model --output=exported
vgmt export --model=runs/a/model --output=exported --format=ctranslate2
"""

import argparse

from vgmt_jax.commands.flags import parse_path


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=parse_path, required=True, help="a model directory")
    parser.add_argument("--output", type=parse_path, required=True, help="a new directory")
    parser.add_argument(
        "--format",
        choices=("transformers", "vtlm", "ctranslate2"),
        default="transformers",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an earlier export in --output"
    )


def run(flags: argparse.Namespace) -> None:
    from vgmt_jax.pytorch.export import export

    export(flags.model, flags.output, flags.format, overwrite=flags.overwrite)
