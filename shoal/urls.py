"""URLs, by way of fsspec. Every failure that may pass is an OSError."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from typing import IO, Any

from shoal.errors import ShoalError

_BUSY_ERRNOS = (errno.EBUSY, errno.EREMOTEIO)  # s3fs's for "slow down" and an internal error


def is_url(path: str) -> bool:
    return bool(re.match(r"([\w+.-]+::)*[\w+.-]+://", path))


@lru_cache(maxsize=1 << 16)
def filesystem(url: str, **options: Any) -> tuple[Any, str]:
    """The URL's fsspec file system, and its path there."""
    import fsspec

    if http := re.search(r"(^|::)(https?)://", url):
        # A server that compresses ignores ranges, and aiohttp reads HTTPS_PROXY only if told to.
        client = {"trust_env": True, "headers": {"Accept-Encoding": "identity"}}
        client |= fsspec.config.conf.get(http[2], {}).get("client_kwargs", {})
        options |= {http[2]: {"client_kwargs": client}} if http[1] else {"client_kwargs": client}
    try:
        found: tuple[Any, str] = fsspec.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise ShoalError(
            f"Cannot open {url!r}: {error}. Check the URL, and install its fsspec package."
        ) from None
    return found


@dataclass(frozen=True, order=True)
class Url:
    """An object or a prefix in a bucket. Methods that a Path has too mean the same."""

    bucket: str  # with its scheme
    parts: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Url":
        scheme, _, rest = text.partition("://")
        bucket, *parts = rest.split("/")
        return cls(f"{scheme}://{bucket}", tuple(filter(None, parts)))

    def __str__(self) -> str:
        return "/".join((self.bucket, *self.parts))

    def __truediv__(self, name: str | PurePath) -> "Url":
        return Url(self.bucket, self.parts + PurePath(name).parts)

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else self.bucket.partition("://")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.bucket, self.parts[:-1])

    @property
    def parents(self) -> list["Url"]:
        return [Url(self.bucket, self.parts[:at]) for at in reversed(range(len(self.parts)))]

    def exists(self) -> bool:
        return bool(self._kind())

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def mkdir(self, *, parents: bool = False, exist_ok: bool = False) -> None:
        """A prefix is there as long as something is under it."""

    def read_bytes(self) -> bytes:
        with self._calling() as (system, key):
            return bytes(system.cat_file(key))

    def write_bytes(self, data: bytes) -> None:
        with self._calling() as (system, key):
            system.pipe_file(key, data)

    def unlink(self, *, missing_ok: bool) -> None:
        with suppress(*[FileNotFoundError] * missing_ok), self._calling() as (system, key):
            system.rm_file(key)

    def names(self) -> list[str]:
        with self._calling() as (system, key):
            found = (name.rstrip("/") for name in system.ls(key, detail=False))
            return [name.rpartition("/")[2] for name in found if name != key]

    def create(self, data: bytes) -> bool:
        """Put if absent. False if something else is there."""
        try:
            with self._calling() as (system, key):
                system.pipe_file(key, data, mode="create")
        except OSError:  # stores differ in what they raise, and a retry may have met its first try
            if not self.exists():
                raise
            return self.read_bytes() == data
        return True

    @property
    def creates_atomically(self) -> bool:
        """fsspec's own way to put if absent looks first and writes then."""
        with self._calling() as (system, _):
            put = getattr(type(system), "_pipe_file", type(system).pipe_file)
            return not put.__module__.startswith("fsspec.")

    def upload(self, file: IO[bytes]) -> None:
        """A large one goes in parts, several at once."""
        file.flush()
        with self._calling() as (system, key):
            try:
                system.put_file(path_of(file), key)
            except FileNotFoundError as error:  # a master has taken it for a dead process's
                raise ConnectionError(f"the upload was aborted: {error}") from None

    def download(self, file: IO[bytes]) -> None:
        with self._calling() as (system, key):
            system.get_file(key, path_of(file))

    def copy_from(self, source: "Url") -> None:
        """Within one bucket. It fails if the source is gone."""
        with source._calling() as (_, theirs), self._calling() as (system, key):
            system.cp_file(theirs, key)

    def abort_uploads(self) -> None:
        """S3 keeps the parts of an upload that was never finished, and bills for them."""
        with self._calling() as (system, key):
            if hasattr(system, "call_s3"):
                bucket, prefix, _ = system.split_path(f"{key}/")
                found = system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
                for upload in found.get("Uploads", ()):
                    system.abort_mpu(bucket, upload["Key"], upload["UploadId"])

    def _kind(self) -> str:
        with suppress(FileNotFoundError), self._calling() as (system, key):
            return str(system.info(key)["type"])
        return ""

    @contextmanager
    def _calling(self) -> Iterator[tuple[Any, str]]:
        # Other processes change what a listing shows.
        system, root = filesystem(self.bucket, use_listings_cache=False)
        try:
            yield system, "/".join((root.rstrip("/"), *self.parts))
        except Exception as error:
            what = f"{str(self)!r}: {getattr(error, 'strerror', None) or error}"
            raise OSError(_errno_of(error), what) from error


def _errno_of(error: Exception) -> int:
    if isinstance(error, FileNotFoundError):
        return errno.ENOENT
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return errno.EACCES
    number = getattr(error, "errno", None)
    return number if isinstance(number, int) and number not in _BUSY_ERRNOS else errno.EIO


def path_of(file: IO[bytes]) -> str:
    """A temporary file has no name, so that a killed process leaves none behind."""
    return f"/dev/fd/{file.fileno()}"
