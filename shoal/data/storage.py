"""Bytes from a local path or an fsspec URL. Every failure is an OSError."""

import io
import os
import re
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from shoal.errors import ShoalError

_TRIES, _FIRST_PAUSE_SECONDS = 5, 0.2
_FINAL = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_VERSION_KEYS = ("ETag", "etag", "generation", "LastModified", "last_modified", "updated", "mtime")
_REMOTE_READ_BYTES = 8 << 20

T = TypeVar("T")


class Version(NamedTuple):
    """It differs whenever the file's content may."""

    size: int
    mark: str


def is_url(path: str) -> bool:
    return bool(re.match(r"([\w+.-]+::)*[\w+.-]+://", path))


@lru_cache(maxsize=1 << 16)
def filesystem(url: str) -> tuple[Any, str]:
    """The URL's fsspec file system, and its path there."""
    import fsspec

    try:
        found: tuple[Any, str] = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise ShoalError(
            f"Cannot open {url!r}: {error}. Check the URL, and install its fsspec package."
        ) from None
    return found


def retried(action: Callable[[], T]) -> T:
    for pauses in range(_TRIES):
        try:
            return action()
        except (*_FINAL, ShoalError):
            raise
        except Exception as error:  # each file system has errors of its own
            last = error
        if pauses < _TRIES - 1:
            time.sleep(_FIRST_PAUSE_SECONDS * 2**pauses)
    raise ConnectionError(f"{_TRIES} tries failed, the last with {type(last).__name__}: {last}")


def version(path: str) -> Version:
    if not is_url(path):
        stat = os.stat(path)
        return Version(stat.st_size, str(stat.st_mtime_ns))
    system, inner = filesystem(path)
    system.invalidate_cache(inner)
    info = retried(lambda: system.info(inner))
    if info.get("size") is None:
        raise OSError("its server does not tell its size, so it cannot be read in ranges")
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
        for result in found:
            if isinstance(result, Exception):
                raise result
        return found

    return retried(fetch)


def open_file(path: str) -> io.BufferedReader:
    if is_url(path):
        return io.BufferedReader(_Remote(path), _REMOTE_READ_BYTES)
    return open(path, "rb")


class _Remote(io.RawIOBase):
    def __init__(self, url: str) -> None:
        self._url, self._size, self._at = url, version(url).size, 0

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
        (data,) = read_ranges(self._url, [(self._at, stop)])
        if len(data) != stop - self._at:
            raise OSError("its server ignores ranges, or it has just changed")
        buffer[: len(data)], self._at = data, stop
        return len(data)
