import gzip
import io
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vgmt_jax.errors import UserError
from vgmt_jax.text_files import MAX_LINE_BYTES, align_lines, normalize_text, read_chunks, read_lines

LINES = ["Zwei Männer.", "", "Eine Straße."]
TEXT = "\n".join(LINES) + "\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.de", TEXT.replace("\n", "\r\n").encode()),
        ("a.de", TEXT.encode("utf-8-sig")),
        ("a.de", TEXT.rstrip().encode()),
        ("a.de.GZ", gzip.compress(TEXT.encode(), mtime=0)),
        ("a.de", unicodedata.normalize("NFD", TEXT).encode()),
        ("a.de", TEXT.replace(" ", "\u00a0\t ").encode()),
    ],
)
def test_read_lines_accepts_common_file_variants(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [normalize_text(line) for line in read_lines(tmp_path / name)] == LINES


@pytest.mark.parametrize("separator", ["\u2028", "\u2029", "\x85", "\x0b", "\x0c", "\x1c", "\r"])
def test_read_lines_splits_only_at_line_feed(tmp_path, separator):
    (tmp_path / "a").write_bytes(f"one{separator}two\nthree\n".encode())
    assert [normalize_text(line) for line in read_lines(tmp_path / "a")] == ["one two", "three"]


@given(st.lists(st.text(st.characters(categories=["L", "N", "So"]))), st.integers(1, 9))
def test_read_chunks_is_independent_of_block_size(lines, block_size):
    content = "".join(line + "\n" for line in lines).encode()
    blocks = iter(
        [content[start : start + block_size] for start in range(0, len(content), block_size)]
    )

    class BlockStream:
        def read1(self, _):
            return next(blocks, b"")

    assert [line for chunk in read_chunks(BlockStream(), "pipe") for line in chunk] == lines


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a", "gut\nschön\n".encode("latin-1"), r"a, line 2: not UTF-8 \(byte 0xf6\)"),
        ("a", b"ok\n" + b"x" * (MAX_LINE_BYTES + 1), "a, line 2: longer than"),
        ("a", b"one\rtwo\r", "a: its lines end in CR alone"),
        ("a.gz", gzip.compress(b"one\n" * 99, mtime=0)[:-9], "a.gz: corrupt gzip"),
    ],
    ids=["latin-1", "long", "CR", "truncated"],
)
def test_read_lines_error_names_file_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_lines(tmp_path / name)


def test_align_lines_drops_only_common_trailing_blanks():
    assert align_lines([["a", "", ""], ["x", "y"]], "12") == [["a", ""], ["x", "y"]]
    with pytest.raises(UserError, match="1: ends at line 1, but 2 has 2 lines"):
        align_lines([["a"], ["x", "y"]], "12")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["A dog.", "A dog.\r\nA cat.\r\n", "你好你好你好\n你好你好\n"])
def test_read_lines_and_read_chunks_reject_utf16(tmp_path, encoding, text):
    (tmp_path / "a.gz").write_bytes(gzip.compress(text.encode(encoding)))
    with pytest.raises(UserError, match=r"a\.gz: is UTF-16"):
        read_lines(tmp_path / "a.gz")
    with pytest.raises(UserError, match="pipe: is UTF-16"):
        list(read_chunks(io.BytesIO(text.encode(encoding)), "pipe"))
