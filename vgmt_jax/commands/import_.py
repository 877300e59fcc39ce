"""Create a model directory from a checkpoint of VTLM's original code.

vgmt import --checkpoint=best-valid_en-de_mmt_bleu.pth --codes=bpe50k.codes --output=imported
"""

import argparse

from vgmt_jax.commands.flags import parse_path, parse_positive_int
from vgmt_jax.errors import require_extra


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint", type=parse_path, required=True, help="a pre-trained or fine-tuned .pth file"
    )
    parser.add_argument("--codes", type=parse_path, required=True, help="its BPE codes")
    parser.add_argument("--output", type=parse_path, required=True, help="a new directory")
    parser.add_argument(
        "--detector",
        default="",
        help="the detector name in the feature store (default: VTLM's Faster R-CNN)",
    )
    group = parser.add_argument_group("settings that the checkpoint's flags may lack")
    group.add_argument("--source", type=str.lower, default="", help="source language (default: en)")
    group.add_argument("--target", type=str.lower, default="", help="target language (default: de)")
    group.add_argument(
        "--heads", type=parse_positive_int, default=0, help="number of attention heads"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an earlier import in --output"
    )


def run(flags: argparse.Namespace) -> None:
    with require_extra("torch"):
        from vgmt_jax.pytorch.vtlm_import import ImportOptions, import_checkpoint

    options = ImportOptions(flags.detector, flags.source, flags.target, flags.heads)
    import_checkpoint(
        flags.checkpoint, flags.codes, flags.output, options, overwrite=flags.overwrite
    )
