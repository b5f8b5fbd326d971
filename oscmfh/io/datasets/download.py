"""Atomic, checksum-verified downloads with retries and mirrors."""

import hashlib
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from oscmfh.utils.errors import InputError
from oscmfh.utils.filesystem import atomic_write
from oscmfh.utils.progress import ProgressCallback

if TYPE_CHECKING:
    from http.client import HTTPResponse

# Called with the amount completed and the total, or None if the total is unknown.

TIMEOUT_SECONDS = 10
# The number of requests per URL when the errors are transient.
MAX_ATTEMPTS = 3
# If a server asks for a longer delay, the next mirror is tried instead.
MAX_RETRY_DELAY_SECONDS = 60
# Far above the size of any registered file, so that a wrong response cannot fill the disk.
MAX_BYTES = 1 << 30

_TRANSIENT_STATUSES = (429, 503)
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RemoteFile:
    """A published file's URL, checksum and mirror URLs.

    The algorithm "git-blob" is the SHA-1 of "blob <size>\\0" followed by the content.
    """

    url: str
    checksum: str
    algorithm: Literal["sha256", "git-blob"] = "sha256"
    mirrors: tuple[str, ...] = ()

    def matches_checksum(self, path: Path) -> bool:
        """Return whether the file at `path` has the published checksum."""
        if self.algorithm == "sha256":
            digest = hashlib.sha256()
        else:
            digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: digest).hexdigest() == self.checksum


class _MirrorError(Exception):
    """One URL did not provide the file."""


class _TransientError(_MirrorError):
    """One URL did not provide the file, but may after `delay_seconds`."""

    def __init__(self, reason: str, delay_seconds: float = 0) -> None:
        super().__init__(reason)
        self.delay_seconds = delay_seconds


def download_file(remote: RemoteFile, path: Path, progress: ProgressCallback | None = None) -> None:
    """Save `remote` at `path`, from the first URL that provides it. An existing file is never replaced.

    Raises:
        InputError: If every URL fails. The message lists the reasons.
    """
    reasons: list[str] = []
    for url in (remote.url, *remote.mirrors):
        if reasons:
            _logger.info("The download failed (%s); trying %s", reasons[-1], url)
        try:
            _download_with_retries(url, remote, path, progress)
            return
        except _MirrorError as error:
            reasons.append(str(error))
        except FileExistsError:
            if path.is_file():  # Another process created it during the download.
                return
            raise
    raise InputError("; ".join(dict.fromkeys(reasons)))


def _download_with_retries(
    url: str, remote: RemoteFile, path: Path, progress: ProgressCallback | None
) -> None:
    for attempt in range(1, MAX_ATTEMPTS + 1):
        try:
            with _open_url(url, default_delay_seconds=2**attempt) as response:
                _save_response(response, remote, path, progress)
            return
        except _TransientError as error:
            if attempt == MAX_ATTEMPTS or error.delay_seconds > MAX_RETRY_DELAY_SECONDS:
                raise
            _logger.info("Retrying the download in %.0f s: %s", error.delay_seconds, error)
            time.sleep(error.delay_seconds)


def _open_url(url: str, default_delay_seconds: float) -> HTTPResponse:
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import urlopen

    try:
        response: HTTPResponse = urlopen(url, timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        error.close()
        reason = f"HTTP {error.code} {error.reason}"
        if error.code not in _TRANSIENT_STATUSES:
            raise _MirrorError(reason) from error
        delay_seconds = _parse_retry_after(error.headers.get("Retry-After", ""), default_delay_seconds)
        raise _TransientError(reason, delay_seconds) from error
    except (OSError, HTTPException) as error:
        raise _MirrorError(getattr(error, "reason", error)) from error
    return response


def _parse_retry_after(header: str, default_seconds: float) -> float:
    """Return the delay in a Retry-After header, which is a number of seconds or an HTTP date."""
    from email.utils import parsedate_to_datetime

    if header.strip().isdecimal():
        return float(header)
    try:
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    except ValueError:
        return default_seconds


def _save_response(
    response: HTTPResponse, remote: RemoteFile, path: Path, progress: ProgressCallback | None
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    total_bytes = response.length
    with atomic_write(path) as temporary_path:
        with temporary_path.open("wb") as file:
            while file.tell() <= MAX_BYTES and (block := _read_block(response, file.tell(), total_bytes)):
                file.write(block)
                if progress:
                    progress(file.tell(), total_bytes)
        if not remote.matches_checksum(temporary_path):
            raise _MirrorError("the downloaded file has the wrong checksum")
        if path.exists():
            raise FileExistsError(path)


def _read_block(response: HTTPResponse, received_bytes: int, total_bytes: int | None) -> bytes:
    from http.client import HTTPException

    of_total = "" if total_bytes is None else f" of {total_bytes:,}"
    reason = f"the transfer was interrupted after {received_bytes:,}{of_total} bytes"
    try:
        block = response.read(1 << 16)
    except (OSError, HTTPException) as error:
        raise _TransientError(reason) from error
    if not block and received_bytes < (total_bytes or 0):
        raise _TransientError(reason)
    return block
