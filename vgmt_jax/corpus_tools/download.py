"""Downloads URLs that come from a data file, and are therefore untrusted."""

import asyncio
import dataclasses
import email.utils
import ipaddress
import socket
import time
from typing import Any

import aiohttp

from vgmt_jax import __version__

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_MAX_RETRIES = 3
_BACKOFF_SECONDS = 0.5  # doubled at each retry, unless the server sends Retry-After
_MAX_RETRY_DELAY_SECONDS = 60
_MAX_HEADER_BYTES = 2**17
_MAX_HEADER_COUNT = 256


class DownloadError(Exception):
    """A row has no usable image. The message is the status that is stored and counted."""


class _TransientError(Exception):
    def __init__(self, retry_after: str) -> None:
        self.retry_after = retry_after


class _PrivateAddressError(OSError):
    pass


@dataclasses.dataclass(frozen=True)
class DownloadLimits:
    """The limits on downloads from untrusted URLs."""

    timeout_seconds: float  # for one attempt, redirects included
    max_bytes: int  # after decompression
    max_connections: int
    allow_private: bool  # whether loopback and private network addresses are allowed


class Downloader:
    """An HTTP client that enforces `limits`. Use it inside `async with downloader.session`."""

    def __init__(self, limits: DownloadLimits) -> None:
        self._limits = limits
        # Not the connector's limit: waiting for a connection must not count toward the timeout.
        self._semaphore = asyncio.Semaphore(limits.max_connections)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, force_close=True, socket_factory=self._create_socket
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
            max_headers=_MAX_HEADER_COUNT,
            headers={"User-Agent": f"vgmt_jax/{__version__}", "Accept-Encoding": "identity"},
        )

    async def download_url(self, url: str) -> bytes:
        """Returns the response body, retrying transient statuses. Raises DownloadError."""
        if not url.lower().startswith(("http://", "https://")):
            raise DownloadError("not HTTP")
        for retry_count in range(_MAX_RETRIES + 1):
            try:
                return await self._request_content(url)
            except _TransientError as error:
                delay = _parse_retry_after(error.retry_after, _BACKOFF_SECONDS * 2**retry_count)
            if retry_count == _MAX_RETRIES or delay > _MAX_RETRY_DELAY_SECONDS:
                break
            await asyncio.sleep(delay)
        raise DownloadError("server unavailable")

    async def _request_content(self, url: str) -> bytes:
        try:
            async with (
                self._semaphore,
                asyncio.timeout(self._limits.timeout_seconds),
                self.session.get(url) as response,
            ):
                if response.status in _TRANSIENT_STATUSES:
                    raise _TransientError(response.headers.get("Retry-After", ""))
                response.raise_for_status()
                content = bytearray()
                async for chunk in response.content.iter_any():
                    content += chunk
                    if max(len(content), response.content_length or 0) > self._limits.max_bytes:
                        raise DownloadError("too large")
                return bytes(content)
        except TimeoutError:
            raise DownloadError("timed out") from None
        except aiohttp.NonHttpUrlClientError:
            raise DownloadError("not HTTP") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            is_private = isinstance(error.__cause__, _PrivateAddressError)
            raise DownloadError("private address" if is_private else "dead link") from None

    def _create_socket(self, address_info: Any) -> socket.socket:
        """Checks the IP address of each connection, after DNS resolution and redirects."""
        family, socket_type, protocol, _, (address, *_) = address_info
        if not (self._limits.allow_private or ipaddress.ip_address(address).is_global):
            raise _PrivateAddressError(address)
        return socket.socket(family, socket_type, protocol)


def _parse_retry_after(value: str, default: float) -> float:
    """Returns the delay in seconds. The header holds either a delay or an HTTP date."""
    if value.isdecimal():
        return float(value)
    try:
        return max(0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
    except ValueError, OverflowError:
        return default
