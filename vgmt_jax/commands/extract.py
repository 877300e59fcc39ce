"""Extract region or grid features from a directory of images.

The same command resumes or adds to a store. A different image under a stored name is rejected.

  vgmt extract --images=flickr30k-images --output=features
  vgmt extract --images=flickr30k-images --output=features --model=facebook/dinov2-small --grid=4
  vgmt extract --images=flickr30k-images --output=features --plugin=mine.py --extractor=mine
"""

import argparse

from vgmt_jax.commands.flags import add_image_size_flag, parse_path, parse_positive_int
from vgmt_jax.commands.termination import exit_on_sigterm
from vgmt_jax.errors import UserError, format_list


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of `vgmt extract`."""
    parser.add_argument(
        "--images", type=parse_path, required=True, help="a directory, searched recursively"
    )
    parser.add_argument("--output", type=parse_path, required=True, help="a new or existing store")
    parser.add_argument(
        "--extractor",
        default="",
        help="a registered extractor (default: backbone with --grid or if --model is a vision "
        "backbone, otherwise detr, for detectors of the DETR family)",
    )
    parser.add_argument(
        "--model",
        default="",
        help="the extractor's model, as a Hugging Face name or a directory, or the name of an "
        "extractor (default for detr: facebook/detr-resnet-50; for backbone: "
        "google/siglip-base-patch16-224)",
    )
    region_count = parser.add_mutually_exclusive_group()
    region_count.add_argument(
        "--grid",
        type=parse_positive_int,
        default=0,
        help="average a vision backbone's patches over this many cells per side (default: 7); "
        "1 gives one vector per image",
    )
    region_count.add_argument(
        "--regions",
        type=parse_positive_int,
        default=0,
        help="the number of regions per image (default for detr: 36)",
    )
    add_image_size_flag(parser)


def run(flags: argparse.Namespace) -> None:
    """Runs `vgmt extract`."""
    from vgmt_jax.data.public_corpora import find_corpus
    from vgmt_jax.features.extract import extract_features
    from vgmt_jax.features.extractor_loading import GRID_EXTRACTOR
    from vgmt_jax.features.extractors import ExtractorSettings

    extractor, regions = flags.extractor, flags.regions
    if flags.grid:
        if extractor not in ("", GRID_EXTRACTOR):
            raise UserError(f"--grid does not apply to --extractor={extractor}; give --regions")
        extractor, regions = GRID_EXTRACTOR, flags.grid**2
    settings = ExtractorSettings(flags.model, regions, flags.max_side)
    images = find_corpus(flags.images)
    with exit_on_sigterm():
        unreadable = extract_features(images, flags.output, extractor, settings)
    if unreadable:
        raise UserError(
            f"{flags.images}: {len(unreadable)} unreadable ({format_list(unreadable)}); "
            f"all other images are in {flags.output}"
        )
