"""Reads UTF-8 text with one sentence per line. All text input goes through this module."""

import codecs
import contextlib
import gzip
import io
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from vgmt_jax.errors import UserError
from vgmt_jax.paths import is_local

MAX_LINE_BYTES = 2**20
_SAMPLE_BYTES = 4096
_GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)


def normalize_text(sentence: str) -> str:
    """Applies NFC, removes byte order marks, and collapses and strips whitespace."""
    return " ".join(unicodedata.normalize("NFC", sentence.replace("\ufeff", "")).split())


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Opens a text file as a binary stream, decompressing it if its suffix is `.gz`.

    Raises:
        UserError: If the file is missing, is a corrupt gzip file, or is UTF-16 or UTF-32.
    """
    if not path.exists():
        raise UserError(f"{path}: no such file")
    with path.open("rb") as file:
        buffered: Any = file if is_local(path) else io.BufferedReader(cast(Any, file))
        stream = gzip.GzipFile(fileobj=buffered) if path.suffix.lower() == ".gz" else buffered
        try:
            _check_not_utf16(stream.peek(_SAMPLE_BYTES), path)
            yield stream
        except _GZIP_ERRORS as error:
            raise UserError(f"{path}: corrupt gzip file ({error})") from None


def _check_not_utf16(first_block: bytes, origin: object) -> None:
    """Detects UTF-16 and UTF-32 by a BOM or NUL bytes. Without a BOM, they may be valid UTF-8."""
    sample = first_block[:_SAMPLE_BYTES]
    has_bom = sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    line_feed_count = sample.count(b"\n\0") + sample.count(b"\0\n")
    has_wide_line_feeds = 2 * line_feed_count > sample.count(b"\n")
    has_wide_characters = len(sample) / 4 < sample.count(b"\0") < len(sample)
    if has_bom or has_wide_line_feeds or has_wide_characters:
        raise UserError(f"{origin}: is UTF-16 or UTF-32, not UTF-8; save the file as UTF-8")


def read_chunks(stream: io.BufferedIOBase, origin: object) -> Iterator[list[str]]:
    """Yields complete lines as soon as they are available, so that a pipe is never delayed.

    Only LF or CRLF ends a line. Lines are stripped, but not normalized.

    Args:
        stream: The binary input.
        origin: The input's name, for error messages.

    Raises:
        UserError: If the input is not UTF-8, has CR line endings, or has a line of more than
            `MAX_LINE_BYTES`.
    """
    line_count, partial_line = 0, b""
    try:
        while block := stream.read1(MAX_LINE_BYTES):
            if not line_count:
                _check_not_utf16(partial_line + block, origin)
            *lines, partial_line = (partial_line + block).split(b"\n")
            # Only the first line can be longer than `block`.
            if len(lines[0] if lines else partial_line) > MAX_LINE_BYTES:
                raise UserError(
                    f"{origin}, line {line_count + 1}: longer than {MAX_LINE_BYTES} bytes"
                )
            if lines:
                yield [
                    _decode_line(line, origin, line_number)
                    for line_number, line in enumerate(lines, line_count + 1)
                ]
                line_count += len(lines)
    except _GZIP_ERRORS as error:
        raise UserError(f"{origin}: corrupt gzip file ({error})") from None
    if not line_count and b"\r" in partial_line.strip():
        raise UserError(f"{origin}: its lines end in CR alone; save it with LF or CRLF")
    if partial_line:
        yield [_decode_line(partial_line, origin, line_count + 1)]


def read_lines(path: Path) -> list[str]:
    """Returns the stripped lines of a plain or gzipped file. See `read_chunks`."""
    with open_bytes(path) as stream:
        return [line for chunk in read_chunks(stream, path) for line in chunk]


def align_lines(files: Sequence[list[str]], origins: Sequence[object]) -> list[list[str]]:
    """Truncates parallel files to one length, removing only trailing lines that are blank in all.

    Args:
        files: The lines of each file.
        origins: The name of each file, for the error message.

    Raises:
        UserError: If one file ends before the last non-blank line of another.
    """
    line_counts = [_find_last_nonblank_line(lines) for lines in files]
    line_count = max(line_counts)
    for origin, lines in zip(origins, files, strict=True):
        if len(lines) < line_count:
            longest_origin = origins[line_counts.index(line_count)]
            raise UserError(
                f"{origin}: ends at line {len(lines)}, but {longest_origin} has {line_count} lines"
            )
    return [lines[:line_count] for lines in files]


def read_aligned(paths: Sequence[Path]) -> list[list[str]]:
    """Returns the lines of each parallel file. See `align_lines`."""
    return align_lines([read_lines(path) for path in paths], paths)


def encode_lines(lines: Sequence[str]) -> bytes:
    """Returns `lines` as UTF-8, with LF after each."""
    return "".join(f"{line}\n" for line in lines).encode()


def _decode_line(line: bytes, origin: object, line_number: int) -> str:
    try:
        return line.decode().removeprefix("\ufeff").strip()
    except UnicodeDecodeError as error:
        raise UserError(
            f"{origin}, line {line_number}: not UTF-8 (byte {error.object[error.start]:#04x}); "
            "save the file as UTF-8"
        ) from None


def _find_last_nonblank_line(lines: list[str]) -> int:
    """Returns its 1-based line number, or 0 if all lines are blank."""
    return next((number for number in range(len(lines), 0, -1) if lines[number - 1]), 0)
