import asyncio
import inspect

import pytest
from PIL import Image

from tests.loopback import serve
from vgmt_jax.corpus_tools.fetch import fetch_corpus
from vgmt_jax.errors import UserError
from vgmt_jax.main import main, parse_args
from vgmt_jax.text_files import read_aligned

COLORS = ["red", "lime", "blue"]


@pytest.fixture
def site(tmp_path):
    directory = tmp_path / "site"
    directory.mkdir()
    for color in COLORS:
        Image.new("RGB", (64, 64), color).save(directory / f"{color}.png")
    (directory / "page.jpg").write_text("<html>Gone</html>")
    with serve(directory) as (base_url, requests):
        yield directory, base_url, requests


def run_fetch(directory, rows, *flags):
    (directory / "rows.tsv").write_text("".join(f"{caption}\t{url}\r\n" for caption, url in rows))
    limits = ["--seconds=2", "--megabytes=1"]
    return main(
        ["fetch", f"--tsv={directory}/rows.tsv", f"--output={directory}/corpus", *limits, *flags]
    )


def read_verified_captions(corpus):
    """Returns the captions, after checking that each image has the color that its caption names."""
    captions, names = read_aligned([corpus / "train.en", corpus / "train.images"])
    for caption, name in zip(captions, names, strict=True):
        with Image.open(corpus / "images" / name) as image:
            expected = Image.new("RGB", (1, 1), caption).getpixel((0, 0))
            assert image.getpixel((9, 9)) == pytest.approx(expected, abs=3)
    return captions


def test_fetch_counts_failed_rows_and_keeps_the_rest_aligned(site, tmp_path, capsys):
    directory, base_url, _ = site
    file_url = (directory / "red.png").as_uri()
    bad_paths = ["gone.png", "page.jpg", "trickle", "endless", f"to/{file_url}"]
    rows = [
        ("red", f"{base_url}/red.png"),
        *(("black", f"{base_url}/{path}") for path in bad_paths),
    ]
    rows += [("black", file_url), ("blue", f"{base_url}/to//blue.png")]
    assert run_fetch(tmp_path, rows, "--allow_private") == 0
    counts = "2 fetched, 2 not HTTP, 1 dead link, 1 not an image, 1 timed out, 1 too large"
    assert capsys.readouterr().out == f"8 rows: {counts}\n"
    assert read_verified_captions(tmp_path / "corpus") == ["red", "blue"]


def test_fetch_corpus_accepts_strings_and_returns_counts(site, tmp_path):
    _, base_url, _ = site
    (tmp_path / "val.tsv").write_text(f"red\t{base_url}/red.png\nblack\t{base_url}/gone.png\n")
    counts = fetch_corpus(str(tmp_path), f"{tmp_path}/corpus", split="VAL", allow_private=True)
    assert counts == {"fetched": 1, "dead link": 1}
    assert (tmp_path / "corpus/val.en").read_text() == "red\n"


@pytest.mark.parametrize(
    ("name", "value"), [("split", "dev"), ("language", "tsv"), ("connections", 0), ("seconds", -1)]
)
def test_fetch_corpus_rejects_invalid_argument(tmp_path, name, value):
    with pytest.raises(UserError, match=f"{name}={value!r} must be"):
        fetch_corpus(tmp_path / "rows.tsv", tmp_path / "corpus", **{name: value})
    assert not (tmp_path / "corpus").exists()


def test_fetch_corpus_defaults_equal_flag_defaults():
    flags = vars(parse_args(["fetch", "--tsv=rows.tsv", "--output=corpus"]))
    defaults = inspect.getfullargspec(fetch_corpus).kwonlydefaults
    assert defaults == {name: flags[name] for name in defaults}


def test_fetch_rejects_loopback_by_default(site, tmp_path, capsys):
    _, base_url, requests = site
    assert run_fetch(tmp_path, [("red", f"{base_url}/red.png")]) == 2
    assert "1 private address" in capsys.readouterr().err
    assert not requests


def test_fetch_resumes_and_retries_only_missing_rows(site, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("vgmt_jax.corpus_tools.fetch._CHUNK_SIZE", 2)
    directory, base_url, requests = site
    rows = [(color, f"{base_url}/{color}.png") for color in ["white", *COLORS]]
    assert run_fetch(tmp_path, rows, "--allow_private") == 0
    (tmp_path / "corpus/fetched/train-2.json").unlink()  # as if it had been killed before this
    Image.new("RGB", (64, 64), "white").save(directory / "white.png")
    requests.clear()
    assert run_fetch(tmp_path, rows, "--allow_private") == 0
    assert sorted(requests) == ["/blue.png", "/lime.png"]
    assert run_fetch(tmp_path, rows, "--allow_private", "--retry") == 0
    assert requests[2:] == ["/white.png"]
    assert read_verified_captions(tmp_path / "corpus") == ["white", *COLORS]
    assert run_fetch(tmp_path, rows[1:], "--allow_private") == 2
    assert "is not from" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["val.en", "VAL.EN", "val.en.gz", "val.images", "val.de", "Val.de.gz"]
)
def test_fetch_rejects_split_with_user_files(site, tmp_path, capsys, name):
    _, base_url, requests = site
    rows, path = [("red", f"{base_url}/red.png")], tmp_path / "corpus" / name
    assert run_fetch(tmp_path, rows, "--allow_private") == 0
    path.write_text("original\n")
    assert run_fetch(tmp_path, rows, "--allow_private", "--split=val") == 2
    assert f"{path}: " in capsys.readouterr().err
    assert (path.read_text(), len(requests)) == ("original\n", 1)
    path.rename(path.with_name("val.tsv"))
    assert run_fetch(tmp_path, rows, "--allow_private", "--split=val") == 0


@pytest.mark.parametrize("has_checksums", [True, False])
def test_fetch_keeps_edited_captions_and_aligned_translations(
    site, tmp_path, capsys, has_checksums
):
    directory, base_url, _ = site
    corpus = tmp_path / "corpus"
    rows = [(color, f"{base_url}/{color}.png") for color in ("white", "red")]
    assert run_fetch(tmp_path, rows, "--allow_private") == 0
    if not has_checksums:
        (corpus / "fetched/train-files.json").unlink()
    (corpus / "train.en").write_text("edited\n")
    assert run_fetch(tmp_path, rows, "--allow_private") == 2
    assert (corpus / "train.en").read_text() == "edited\n"
    (corpus / "train.en").write_text("red\n")
    (corpus / "train.de").write_text("rot\n")
    Image.new("RGB", (64, 64), "white").save(directory / "white.png")
    assert run_fetch(tmp_path, rows, "--allow_private", "--retry") == 2
    assert "train.de: would not be aligned" in capsys.readouterr().err
    assert run_fetch(tmp_path, rows, "--allow_private") == 0
    (corpus / "train.de").unlink()
    assert run_fetch(tmp_path, rows, "--allow_private", "--retry") == 0
    assert read_verified_captions(corpus) == ["white", "red"]


def test_fetch_keeps_an_image_that_it_did_not_write(site, tmp_path, capsys):
    rows = [("red", f"{site[1]}/red.png")]
    assert run_fetch(tmp_path, rows, "--allow_private") == 0
    path = tmp_path / "corpus/images/val-00000/val-00000000.jpg"
    path.parent.mkdir()
    Image.new("RGB", (64, 64), "blue").save(path)
    original = path.read_bytes()
    assert run_fetch(tmp_path, rows, "--allow_private", "--split=val") == 2
    assert f"{path}: fetch did not write" in capsys.readouterr().err
    assert path.read_bytes() == original


def test_fetch_retries_transient_errors_and_decodes_responses(site, tmp_path, capsys, monkeypatch):
    directory, base_url, requests = site
    delays, sleep = [], asyncio.sleep

    def record_sleep(delay):
        delays.append(delay)
        return sleep(0)

    monkeypatch.setattr(asyncio, "sleep", record_sleep)
    (directory / "bomb").write_bytes(bytes(2**23))
    paths = ["busy/429/2/7", "busy/503/1/Wed,%2021%20Oct%202015%2007:28:00%20GMT", "gzip", "header"]
    paths += ["busy/503/9/invalid", "busy/429/1/86400"]
    rows = [("red", f"{base_url}/{path}/red.png") for path in paths]
    assert run_fetch(tmp_path, [*rows, ("black", f"{base_url}/gzip/bomb")], "--allow_private") == 0
    assert capsys.readouterr().out == "7 rows: 4 fetched, 2 server unavailable, 1 too large\n"
    assert sorted(filter(None, delays)) == [0.5, 1, 2, 7, 7]
    assert requests.count("/busy/503/9/invalid/red.png") == 4
    assert read_verified_captions(tmp_path / "corpus") == ["red"] * 4
