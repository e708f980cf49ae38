"""Bytes from a local path or an fsspec URL. Every failure that may pass is an OSError."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import tenacity

from shoal.errors import ShoalError
from shoal.urls import filesystem, is_url

_TRIES, _FIRST_PAUSE_SECONDS = 5, 0.2
_REFUSALS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_BUSY_STATUSES = (408, 429)
TIME_KEYS = ("LastModified", "Last-Modified", "last_modified", "updated", "mtime")
_VERSION_KEYS = ("ETag", "etag", "generation", *TIME_KEYS)
_REMOTE_READ_BYTES = 8 << 20

T = TypeVar("T")


class Version(NamedTuple):
    """It differs whenever the file's content may."""

    size: int
    mark: str


def is_refusal(error: BaseException) -> bool:
    """Whether the storage has answered that the file is not there, or may not be read."""
    # fsspec calls every failure of an HTTP request "not found", and gives the truth as its cause.
    cause = error.__cause__ or error
    if type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError):
        status = getattr(cause, "status", 500)
        return status < 500 and status not in _BUSY_STATUSES
    return isinstance(error, _REFUSALS)


def retried(action: Callable[[], T]) -> T:
    """For a few seconds, so that one lost request does not undo the scan of a large file."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_attempt(_TRIES),
        wait=tenacity.wait_exponential(_FIRST_PAUSE_SECONDS),
    )
    try:
        return retrying(action)
    except tenacity.RetryError as failed:
        last = (error := failed.last_attempt.exception()) and (error.__cause__ or error)
        raise ConnectionError(
            f"{_TRIES} tries failed, the last with {type(last).__name__}: {last}"
        ) from None
    except (OSError, ShoalError):
        raise
    except Exception as error:  # an HTTP status such as 403
        raise PermissionError(str(error)) from None


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, Exception) and not (isinstance(error, ShoalError) or is_refusal(error))


def version(path: str) -> Version:
    if not is_url(path):
        return local_version(os.stat(path))
    system, inner = filesystem(path)
    system.invalidate_cache(inner)
    info = retried(lambda: system.info(inner))
    if info.get("size") is None:
        raise _no_ranges(path, "does not tell its size")
    return remote_version(info)


def local_version(stat: os.stat_result) -> Version:
    return Version(stat.st_size, str(stat.st_mtime_ns))


def remote_version(info: Mapping[str, Any]) -> Version:
    return Version(info["size"], str(next((info[k] for k in _VERSION_KEYS if k in info), "")))


def read_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """Remote ones are fetched side by side."""
    if not is_url(path):
        with open(path, "rb", buffering=0) as file:
            return [os.pread(file.fileno(), stop - start, start) for start, stop in ranges]
    system, inner = filesystem(path)
    starts, stops = map(list, zip(*ranges, strict=True))

    def fetch() -> list[bytes]:
        found: list[bytes] = system.cat_ranges([inner] * len(ranges), starts, stops)
        for result, (start, stop) in zip(found, ranges, strict=True):
            if isinstance(result, Exception):
                raise result
            if len(result) > stop - start:
                raise _no_ranges(path, "sends the whole file for a part of it")
        return found

    return retried(fetch)


def _no_ranges(url: str, fault: str) -> ShoalError:
    return ShoalError(
        f"{url!r} cannot be read in ranges: its server {fault}. Download the file, or serve it with "
        "a server that honours Range."
    )


def open_file(path: str) -> io.BufferedReader:
    if is_url(path):
        return io.BufferedReader(_Remote(path, version(path).size, {}), _REMOTE_READ_BYTES)
    return open(path, "rb")


def open_ranges(path: str, size: int, ranges: Sequence[tuple[int, int]]) -> io.RawIOBase:
    """For a reader that will ask for just these ranges, one after another."""
    fetched = read_ranges(path, ranges) if ranges else ()
    return _Remote(path, size, dict(zip(ranges, fetched, strict=True)))


class _Remote(io.RawIOBase):
    def __init__(self, url: str, size: int, fetched: dict[tuple[int, int], bytes]) -> None:
        self._url, self._size, self._fetched, self._at = url, size, fetched, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        if (stop := min(self._size, self._at + len(buffer))) <= self._at:
            return 0
        span = self._at, stop
        data = self._fetched.pop(span, None) or read_ranges(self._url, [span])[0]
        if len(data) != stop - self._at:
            raise OSError("it has just changed")
        buffer[: len(data)], self._at = data, stop
        return len(data)
