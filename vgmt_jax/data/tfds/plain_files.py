"""Converts a TFDS corpus to the plain files that the rest of the toolkit reads."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.core.download.download_manager import NonMatchingChecksumError

from vgmt_jax.data.tensorflow_on_cpu import tf
from vgmt_jax.errors import UserError
from vgmt_jax.text_files import encode_lines, normalize_text


def write_multi30k(directory: Path, config: str) -> None:
    """Writes `<split>.<language>` and `<split>.images` for a language pair such as `de-en`."""
    builder = _prepare_builder("multi30k", config=config)
    for split in builder.info.splits:
        examples = list(_iterate_examples(builder, split))
        for field in builder.info.features:
            lines = [example[field].decode() for example in examples]
            (directory / f"{split}.{field}").write_bytes(encode_lines(lines))


def write_conceptual_captions(directory: Path) -> None:
    """Writes `<split>.tsv`, with a caption and a URL on each line."""
    try:
        builder = _prepare_builder("conceptual_captions")
    except UserError as error:
        raise UserError(
            f"{error}; to use a local copy, give `vgmt fetch --tsv=Train_GCC-training.tsv`"
        ) from None
    for split in builder.info.splits:
        with (directory / f"{split}.tsv").open("wb") as file:
            for example in _iterate_examples(builder, split):
                file.write(b"%s\t%s\n" % (example["caption"], example["url"]))


def write_coco_captions(directory: Path) -> None:
    """Writes the images, `<split>.en` and `<split>.images` of Karpathy and Li's `train` and `val`.

    The Ambiguous COCO test set is drawn from COCO's images; see docs/data.md.
    """
    builder = _prepare_builder("coco_captions")
    for split in ("train", "val"):
        captions, names = [], []
        for example in _iterate_examples(
            builder, split, decoders={"image": tfds.decode.SkipDecoding()}
        ):
            name = Path(example["image/filename"].decode()).name
            (directory / name).write_bytes(example["image"])
            captions += [normalize_text(text.decode()) for text in example["captions"]["text"]]
            names += [name] * len(example["captions"]["text"])
        (directory / f"{split}.en").write_bytes(encode_lines(captions))
        (directory / f"{split}.images").write_bytes(encode_lines(names))


def _prepare_builder(name: str, config: str | None = None) -> Any:
    """Returns the builder `name`, after downloading and preparing its dataset."""
    configs = tfds.builder_cls(name).builder_configs
    if config is not None and config not in configs:
        raise UserError(f"tfds:{name}: has the configs {', '.join(configs)}, but not {config}")
    builder = tfds.builder(name, config=config)
    try:
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    except (tfds.download.DownloadError, NonMatchingChecksumError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"tfds:{name}: cannot be downloaded ({cause})") from None
    return builder


def _iterate_examples(builder: Any, split: str, **kwargs: Any) -> Iterator[dict[str, Any]]:
    """Returns the examples of `split` in their stored order."""
    read_config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    dataset: tf.data.Dataset = builder.as_dataset(split=split, read_config=read_config, **kwargs)
    return dataset.as_numpy_iterator()
