"""Builds a corpus directory of images, captions and image names from a TSV file of URLs."""

import asyncio
import collections
import dataclasses
import hashlib
import io
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from PIL import Image

from vgmt_jax import output_safety, storage
from vgmt_jax.corpus_tools.download import Downloader, DownloadError, DownloadLimits
from vgmt_jax.corpus_tools.split_files import SplitFiles, is_language_suffix
from vgmt_jax.data.captions import Link, read_links
from vgmt_jax.data.public_corpora import find_corpus
from vgmt_jax.errors import UserError
from vgmt_jax.features.images import UNREADABLE, decode_image
from vgmt_jax.paths import as_path
from vgmt_jax.progress import create_progress_bar
from vgmt_jax.text_files import encode_lines, read_lines

FETCHED = "fetched"  # the status of a row whose image was saved
_STATE_DIRECTORY = "fetched"  # holds checksums, and one file of statuses per chunk
_JPEG_COMMENT = b"vgmt fetch"
_CHUNK_SIZE = 1000  # rows
_CONCURRENT_CHUNKS = 4  # so that one chunk's slowest URLs leave no connection idle


@dataclasses.dataclass(frozen=True)
class _FetchJob:
    output: Path
    split: str
    language: str
    max_side: int
    limits: DownloadLimits
    retry: bool

    def get_image_name(self, row_index: int) -> str:
        return f"{self.split}-{row_index // _CHUNK_SIZE:05d}/{self.split}-{row_index:08d}.jpg"

    def get_state_path(self, name: str) -> Path:
        return self.output / _STATE_DIRECTORY / f"{self.split}-{name}"


def fetch_corpus(
    tsv: str | Path,
    output: str | Path,
    *,
    split: str = "train",
    language: str = "en",
    max_side: int = 800,
    seconds: float = 20,
    megabytes: int = 20,
    connections: int = 64,
    retry: bool = False,
    allow_private: bool = False,
) -> collections.Counter[str]:
    """Downloads the images of a TSV file into a corpus directory. A repeated call resumes.

    `<split>.<language>` and `<split>.images` get one line per saved image. The function runs its
    own event loop; inside a running one, as in a notebook, call it through `asyncio.to_thread`.

    Args:
        tsv: A file of captions and URLs, a directory that has `<split>.tsv`, or `tfds:<name>`.
        output: The corpus directory.
        split: `train`, `val`, or a name that starts with `test`.
        language: The language tag of the captions.
        max_side: Images with a longer side, in pixels, are downscaled to it.
        seconds: The timeout of one download attempt.
        megabytes: The maximum size of one download, after decompression.
        connections: The maximum number of concurrent downloads.
        retry: Whether to download the rows that failed in an earlier call again.
        allow_private: Whether to connect to loopback and private network addresses.

    Returns:
        The number of rows per status: `"fetched"`, or a failure such as `"timed out"`.

    Raises:
        UserError: An argument is invalid, no image was saved, or a file would be replaced that
            this function did not write.
    """
    split, language = split.lower(), language.lower()
    _check_split_and_language(split, language)
    _check_positive(
        max_side=max_side, seconds=seconds, megabytes=megabytes, connections=connections
    )
    tsv_path = find_corpus(tsv)
    if tsv_path.is_dir():
        tsv_path = tsv_path / f"{split}.tsv"
    limits = DownloadLimits(seconds, megabytes * 2**20, connections, allow_private)
    job = _FetchJob(as_path(output), split, language, max_side, limits, retry)
    counts = collections.Counter(_fetch_split(tsv_path, job))
    if not counts[FETCHED]:
        raise UserError(
            f"{tsv_path}: no image was fetched ({format_status_counts(counts)}); "
            "--retry downloads the failed rows again"
        )
    return counts


def format_status_counts(counts: collections.Counter[str]) -> str:
    """Formats the result of `fetch_corpus`, as in `2 fetched, 1 timed out`."""
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def _check_split_and_language(split: str, language: str) -> None:
    if not re.fullmatch(r"train|val|test\w*", split):
        raise UserError(f"split={split!r} must be train, val or a name that starts with test")
    if not is_language_suffix(language):
        raise UserError(f"language={language!r} must be a language tag, such as en or pt-br")


def _check_positive(**arguments: float) -> None:
    for name, value in arguments.items():
        if not value > 0:
            raise UserError(f"{name}={value} must be positive")


def _fetch_split(tsv: Path, job: _FetchJob) -> list[str]:
    """Downloads the pending rows, writes the split's files, and returns each row's status."""
    links = read_links(tsv)
    with output_safety.lock_directory(job.output, _STATE_DIRECTORY, "directory of fetched images"):
        links = _match_recorded_links(links, tsv, job)
        statuses = _read_statuses(len(links), job)
        files = SplitFiles(job.output, job.split, job.get_state_path("files.json"))
        contents = _build_contents(links, statuses, job)
        files.check_ownership(contents)
        is_new_split = not any(statuses)
        if is_new_split or (job.retry and set(statuses) != {FETCHED}):
            files.check_no_translations(contents)
        (job.output / _STATE_DIRECTORY).mkdir(exist_ok=True)
        storage.write_atomically(job.get_state_path("links.sha256"), _hash_urls(links))
        files.save_checksums()
        try:
            asyncio.run(_fetch_rows(links, statuses, job))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        files.write_files(_build_contents(links, statuses, job))
    return statuses


def _hash_urls(links: Sequence[Link]) -> bytes:
    return hashlib.sha256(encode_lines([link.url for link in links])).hexdigest().encode()


def _match_recorded_links(links: list[Link], tsv: Path, job: _FetchJob) -> list[Link]:
    """Returns `links`, numbered as in the earlier run. Raises UserError if that had other URLs."""
    path = job.get_state_path("links.sha256")
    if not path.exists() or path.read_bytes() == _hash_urls(links):
        return links
    caption, _, url = next(filter(None, read_lines(tsv)), "").rpartition("\t")
    with_header = [Link(0, caption, url), *links]  # earlier releases numbered a header row too
    if path.read_bytes() == _hash_urls(with_header):
        return with_header
    raise UserError(
        f"{job.output}: its {job.split} split is not from {tsv}; choose another --split or --output"
    )


def _read_statuses(row_count: int, job: _FetchJob) -> list[str]:
    """Returns the recorded status of each row, or an empty string if it was not attempted."""
    statuses = [""] * row_count
    for start in range(0, row_count, _CHUNK_SIZE):
        path = job.get_state_path(f"{start}.json")
        if path.exists():
            statuses[start : start + _CHUNK_SIZE] = msgspec.json.decode(path.read_bytes())
    return statuses


def _build_contents(
    links: Sequence[Link], statuses: Sequence[str], job: _FetchJob
) -> dict[str, bytes]:
    """Returns the contents of the split's two files, by file name."""
    indices = [index for index, status in enumerate(statuses) if status == FETCHED]
    return {
        f"{job.split}.images": encode_lines([job.get_image_name(index) for index in indices]),
        f"{job.split}.{job.language}": encode_lines([links[index].caption for index in indices]),
    }


async def _fetch_rows(links: Sequence[Link], statuses: list[str], job: _FetchJob) -> None:
    """Downloads the pending rows, and updates `statuses` in place."""
    downloader = Downloader(job.limits)

    async def fetch_row(index: int) -> None:
        if statuses[index] == FETCHED or (statuses[index] and not job.retry):
            return
        try:
            content = await downloader.download_url(links[index].url)
            await asyncio.wrap_future(pool.submit(_save_image, content, index, job))
            statuses[index] = FETCHED
        except DownloadError as error:
            statuses[index] = str(error)

    async def fetch_chunks(starts: Iterator[int]) -> None:
        for start in starts:
            stop = min(start + _CHUNK_SIZE, len(links))
            await asyncio.gather(*map(fetch_row, range(start, stop)))
            storage.write_json(job.get_state_path(f"{start}.json"), statuses[start:stop])
            bar.update(stop - start)

    chunk_starts = iter(range(0, len(links), _CHUNK_SIZE))  # shared by the tasks
    with ThreadPoolExecutor() as pool, create_progress_bar("fetch", len(links), "row") as bar:
        # An error cancels the other chunks, which would record a closed session as dead links.
        async with downloader.session, asyncio.TaskGroup() as tasks:
            for _ in range(_CONCURRENT_CHUNKS):
                tasks.create_task(fetch_chunks(chunk_starts))


def _save_image(content: bytes, row_index: int, job: _FetchJob) -> None:
    try:
        pixels = decode_image(io.BytesIO(content), job.max_side)
    except Image.DecompressionBombError:
        raise DownloadError("too large") from None
    except UNREADABLE:
        raise DownloadError("not an image") from None
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "jpeg", quality=95, comment=_JPEG_COMMENT)
    path = job.output / "images" / job.get_image_name(row_index)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.write_atomically(path, encoded.getvalue())
    elif not _is_fetched_image(path.read_bytes(), encoded):
        raise UserError(f"{path}: fetch did not write this file, and needs its name; move it")


def _is_fetched_image(content: bytes, downloaded: io.BytesIO) -> bool:
    """Returns whether an interrupted run wrote `content`. Earlier releases wrote no comment."""
    try:
        with Image.open(io.BytesIO(content)) as existing, Image.open(downloaded) as expected:
            has_comment = existing.info.get("comment") == _JPEG_COMMENT
            return has_comment or existing.tobytes() == expected.tobytes()
    except UNREADABLE:
        return False
