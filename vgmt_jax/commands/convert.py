"""Convert existing region features to a feature store.

The input is a directory of VTLM's .pkl files, bottom-up attention's .tsv or directory of .npz
files, or one .npy, HDF5 or .pth array, such as fairseq_mmt's. The same command resumes, and other
inputs add to the store.

  vgmt convert --input=trainval_36.tsv --output=features --detector=bottom-up
  vgmt convert --input=train.npy --names=train.images --output=features --detector=resnet50
"""

import argparse
import dataclasses

from vgmt_jax.commands.flags import parse_path, parse_positive_int
from vgmt_jax.commands.termination import exit_on_sigterm


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of `vgmt convert`."""
    parser.add_argument("--input", type=parse_path, required=True)
    parser.add_argument("--output", type=parse_path, required=True, help="a new or existing store")
    parser.add_argument(
        "--detector", default="", help="a name for the model that computed the features"
    )
    parser.add_argument(
        "--regions",
        type=parse_positive_int,
        default=0,
        help="the number of leading regions to keep per image (default: all)",
    )
    parser.add_argument("--labels", type=parse_path, help="VTLM's object_vocab.json")
    array = parser.add_argument_group("for an array")
    array.add_argument("--names", type=parse_path, help="a file with each row's image name")
    array.add_argument("--key", default="", help="the dataset, if an HDF5 file has several")
    array.add_argument("--channels_first", action="store_true", help="as in [N, 2048, 7, 7]")


def run(flags: argparse.Namespace) -> None:
    """Runs `vgmt convert`."""
    from vgmt_jax.features.convert import ConvertSettings, convert_features

    values = {
        field.name: getattr(flags, field.name) for field in dataclasses.fields(ConvertSettings)
    }
    with exit_on_sigterm():
        convert_features(ConvertSettings(**values))
