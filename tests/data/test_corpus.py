import gzip
import shutil

import pytest

from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.corpus_files import list_task2_files
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.image_names import NO_IMAGE
from vgmt_jax.errors import UserError


@pytest.fixture
def directory(corpus, tmp_path):
    return shutil.copytree(corpus, tmp_path / "my corpus")


def replace_line(path, line_number, line):
    lines = path.read_text().splitlines()
    lines[line_number - 1 : line_number] = [] if line is None else [line]
    path.write_text("\n".join(lines) + "\n")


def read_validation(directory, missing_images="error", languages=("en", "de")):
    store = FeatureStore(directory / "features")
    return Corpus(directory, *languages).read("val", store, missing_images)


def test_corpus_reads_same_sentences_in_either_direction(directory):
    forward, backward = (
        read_validation(directory),
        read_validation(directory, languages=("de", "en")),
    )
    assert (forward.source, forward.target) == (backward.target, backward.source)
    assert forward.source == (directory / "val.en").read_text().splitlines()


def test_corpus_checksum_ignores_layout_gzip_and_letter_case(directory, tmp_path):
    task = tmp_path / "multi30k/data/task1"
    (task / "raw").mkdir(parents=True)
    (task / "image_splits").mkdir()
    for language in ("en", "DE"):
        content = (directory / f"val.{language.lower()}").read_bytes()
        (task / f"raw/val.{language}.gz").write_bytes(gzip.compress(content))
    shutil.copy(directory / "val.images", task / "image_splits/val.txt")
    store = FeatureStore(directory / "features")
    split = Corpus(tmp_path / "multi30k", "en", "de").read("val", store, "error")
    assert split.compute_checksum() == read_validation(directory).compute_checksum()


def test_list_monolingual_files_returns_task2_training_captions(tmp_path):
    for name in ("task1/raw", "task1/image_splits", "task2/raw"):
        (tmp_path / "data" / name).mkdir(parents=True)
    for name in ("train.1.de.gz", "train.2.de", "train.1.en", "val.1.de", "test_2016.1.de"):
        (tmp_path / "data/task2/raw" / name).touch()
    corpus = Corpus(tmp_path, "fr", "de")
    assert [path.name for path in corpus.list_monolingual_files("de")] == [
        "train.1.de.gz",
        "train.2.de",
    ]
    assert not corpus.list_monolingual_files("fr")


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("val.de", None, r"val.de: ends at line 7, but .*val.en has 8 lines"),
        ("val.images", None, r"val.images: ends at line 7"),
        ("val.de", " \u00a0", r"val.de, line 3: the sentence is empty"),
        ("val.images", "missing.jpg", r"val.images, line 3: 1 of 8 images .*\(missing.jpg\)"),
    ],
)
def test_corpus_error_names_file_and_line(directory, file, line, message):
    replace_line(directory / file, 3, line)
    with pytest.raises(UserError, match=message):
        read_validation(directory)


def test_corpus_skips_or_keeps_sentence_without_image(directory):
    original = read_validation(directory)
    replace_line(directory / "val.images", 3, "missing.jpg")
    text_only, skipped = read_validation(directory, "text_only"), read_validation(directory, "skip")
    assert text_only.source == original.source
    assert text_only.image_indices[2] == NO_IMAGE
    assert skipped.skipped == 1
    assert skipped.scatter_to_lines(skipped.target) == [
        *original.target[:2],
        "",
        *original.target[3:],
    ]
    assert [skipped.store.names[index] for index in skipped.image_indices[1:3]] == [
        "val-1",
        "val-3",
    ]


def test_corpus_rejects_differing_gzip_copy(directory):
    (directory / "val.de.gz").write_bytes(gzip.compress((directory / "val.de").read_bytes()))
    assert len(read_validation(directory)) == 8
    replace_line(directory / "val.de", 1, "Anders.")
    with pytest.raises(UserError, match="differ"):
        read_validation(directory)


@pytest.mark.slow
def test_corpus_reads_all_of_real_multi30k(real_data):
    corpus = Corpus(real_data / "multi30k", "fr", "de")
    sizes = {
        name: len(corpus.read(name, None, "error")) for name in ["train", *corpus.list_test_names()]
    }
    assert sizes == {
        "train": 29000,
        "test_2016_flickr": 1000,
        "test_2017_flickr": 1000,
        "test_2017_mscoco": 461,
    }


def test_list_task2_files_deduplicates_gzip_copy(tmp_path):
    (tmp_path / "raw").mkdir()
    for name in ("train.1.en", "train.1.en.bak", "TRAIN.2.EN"):
        (tmp_path / "raw" / name).write_text("A dog.\n")
    (tmp_path / "raw/train.1.en.gz").write_bytes(gzip.compress(b"A dog.\n"))
    assert [path.name for path in list_task2_files(tmp_path, "en")] == ["train.1.en", "TRAIN.2.EN"]
    (tmp_path / "raw/train.1.en").write_text("A cat.\n")
    with pytest.raises(UserError, match="differ"):
        list_task2_files(tmp_path, "en")


@pytest.mark.parametrize(("split", "language"), [("val", "fr"), ("test2016", "de")])
def test_corpus_lists_available_files_in_error(corpus, split, language):
    listing = r"it has test \(de, en, images\), train \(de, en, images\), val"
    with pytest.raises(UserError, match=listing):
        Corpus(corpus, "en", language).read(split, None, "error")
