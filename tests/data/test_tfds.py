import gzip
import json

import numpy as np
import pytest
import tensorflow_datasets as tfds

from tests import tiny
from tests.loopback import serve
from vgmt_jax.data.captions import read_links
from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.public_corpora import find_corpus
from vgmt_jax.data.tfds import ConceptualCaptions, Multi30k
from vgmt_jax.data.tfds.text_builder import compute_checksum
from vgmt_jax.errors import UserError
from vgmt_jax.features.images import read_image
from vgmt_jax.text_files import read_aligned


@pytest.fixture(autouse=True)
def isolate_caches(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)


def write_checkout(directory, splits, languages):
    for subdirectory in ("raw", "image_splits"):
        (directory / "data/task1" / subdirectory).mkdir(parents=True)
    for split in splits:
        (directory / f"data/task1/image_splits/{split}.txt").write_text("2.jpg\n1.jpg\n")
        for language in languages:
            content = gzip.compress(f"{split} {language} two\n{split} {language} one\n".encode())
            (directory / f"data/task1/raw/{split}.{language}.gz").write_bytes(content)
    return directory


def test_find_corpus_downloads_multi30k_pair_once(tmp_path, monkeypatch):
    splits = ["test_2016_flickr", "test_2018_flickr", "train", "val"]
    with serve(write_checkout(tmp_path / "site", splits, ["cs", "fr"])) as (url, _):
        monkeypatch.setattr(Multi30k, "UPSTREAM", url)
        with pytest.raises(UserError, match="its checksum differs"):
            find_corpus("tfds:multi30k", "fr", "cs")
        monkeypatch.setattr("vgmt_jax.data.tfds.text_builder.read_checksums", dict)
        find_corpus("tfds:multi30k", "fr", "cs")
    corpus = Corpus(find_corpus("tfds:multi30k", "cs", "fr"), "cs", "fr")
    assert corpus.list_split_names() == splits
    assert corpus.read("val", None, "error").target == ["val fr two", "val fr one"]


def test_find_corpus_writes_conceptual_captions_as_tsv(tmp_path, monkeypatch):
    for name in ("Train/GCC-training.tsv", "Validation/GCC-1.1.0-Validation.tsv"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(
            "".join(f'"a" {index}\t{name}/{index}\n' for index in range(30))
        )
    monkeypatch.setattr(ConceptualCaptions, "UPSTREAM", str(tmp_path))
    assert read_links(find_corpus("tfds:conceptual_captions") / "val.tsv") == read_links(
        tmp_path / name
    )


def test_find_corpus_aligns_coco_captions_with_images(monkeypatch):
    def generate_examples(builder, split):
        """Replaces 20 GB of downloads. The real builder's features encode these examples."""
        objects = {field: [] for field in builder.info.features["objects"].feature}
        for index in range(3):
            captions = [
                {"id": view, "text": f"View {view} of\n{split}{index}.jpg"}
                for view in range(index + 1)
            ]
            image = {
                "image": np.zeros((8, 8, 3), np.uint8),
                "image/filename": f"{split}{index}.jpg",
            }
            yield index, image | {"image/id": index, "objects": objects, "captions": captions}

    monkeypatch.setattr(
        tfds.builder_cls("coco_captions"),
        "_split_generators",
        lambda builder, dl_manager: {
            split: generate_examples(builder, split) for split in ("train", "val")
        },
    )
    directory = find_corpus("tfds:coco_captions")
    captions, names = read_aligned([directory / "train.en", directory / "train.images"])
    assert [caption.split()[-1] for caption in captions] == names
    assert len(names) == 6
    assert read_image(directory / names[0], 32).shape == (32, 32, 3)


@pytest.mark.slow
def test_multi30k_builds_from_real_checkout_and_trains(real_data, tmp_path):
    Multi30k(config="de-en", origin=str(real_data / "multi30k")).download_and_prepare()
    downloaded, checkout = (
        Corpus(directory, "en", "de")
        for directory in (find_corpus("tfds:multi30k", "en", "de"), real_data / "multi30k")
    )
    assert downloaded.list_split_names() == checkout.list_split_names()
    for name in downloaded.list_split_names():
        np.testing.assert_equal(
            *(corpus.read(name, None, "error").text for corpus in (downloaded, checkout))
        )
    overrides = ("train.max_steps=1", "train.score_tests=false", "search.beam=1")
    assert tiny.run_train("transformer", "tfds:multi30k", tmp_path / "run", *overrides) == 0
    run_record = json.loads((tmp_path / "run/run.json").read_text())
    assert run_record["stages"]["translation"]["examples"] == 29_000


@pytest.mark.parametrize("name", ["train.cs.gz", "val.fr.gz"], ids=["checksum", "alignment"])
def test_find_corpus_downloads_corrupt_file_again(tmp_path, monkeypatch, name):
    splits = ["test_2016_flickr", "test_2018_flickr", "train", "val"]
    site = write_checkout(tmp_path / "site", splits, ["cs", "fr"])
    checksums = {
        "data/task1/raw/train.cs.gz": compute_checksum(site / "data/task1/raw/train.cs.gz")
    }
    monkeypatch.setattr("vgmt_jax.data.tfds.text_builder.read_checksums", lambda: checksums)
    path = site / "data/task1/raw" / name
    original = path.read_bytes()
    path.write_bytes(gzip.compress(b"wrong\n"))
    with serve(site) as (url, _):
        monkeypatch.setattr(Multi30k, "UPSTREAM", url)
        with pytest.raises(UserError, match=r"checksum differs|ends at line 1"):
            find_corpus("tfds:multi30k", "fr", "cs")
        path.write_bytes(original)
        corpus = Corpus(find_corpus("tfds:multi30k", "fr", "cs"), "cs", "fr")
    assert corpus.read("train", None, "error").source == ["train cs two", "train cs one"]


def test_conceptual_captions_error_suggests_local_copy(tmp_path, monkeypatch):
    with serve(tmp_path) as (url, _):
        monkeypatch.setattr(ConceptualCaptions, "UPSTREAM", url)
        with pytest.raises(UserError, match="local copy, give `vgmt fetch --tsv="):
            find_corpus("tfds:conceptual_captions")
