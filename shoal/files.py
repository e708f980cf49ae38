"""A job's files, on a disk or in a bucket. A crash in a write leaves the old one or the new one."""

import errno
import hashlib
import io
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from shoal.errors import ShoalError
from shoal.urls import Url, is_url

Location = Path | Url


def location(text: str | Location) -> Location:
    if not isinstance(text, str):
        return text
    return Url.parse(text) if is_url(text) else Path(text)


def given_location(given: str | os.PathLike[str]) -> Location:
    """Of a user's. A URL is stored and logged, so it must have no secret."""
    text = os.fspath(given).removeprefix("file://")
    if re.match(r"[^/]*://[^/]*:[^/]*@|[^/]*://.*\?", text):  # the message must not repeat it
        raise ShoalError(
            "The URL must have no password or query. Give credentials to fsspec, through the "
            "environment or its config."
        )
    if re.match(r"[\w+.-]+::.*://|[\w+.-]{2,}:/[^/]", text):
        raise ShoalError(
            f"{text!r} is no plain URL. Write it as s3://BUCKET/PREFIX, in a str and not a Path."
        )
    return Url.parse(text) if is_url(text) else Path(text).expanduser()


def for_users(place: Location) -> Path | str:
    return place if isinstance(place, Path) else str(place)


def local_side(job_dir: Location) -> Path:
    """Where a job keeps what concerns only this machine: a launcher's lock, token and store."""
    if isinstance(job_dir, Path):
        return job_dir
    digest = hashlib.sha256(str(job_dir).encode()).hexdigest()[:16]
    return Path(tempfile.gettempdir(), f"shoal-{os.getuid()}-{digest}")


def names(folder: Location) -> list[str]:
    """Raises OSError if it cannot be seen. In a bucket, an empty folder is not there."""
    return os.listdir(folder) if isinstance(folder, Path) else folder.names()


def names_if_any(folder: Location) -> list[str]:
    try:
        return names(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def make_folder(folder: Location) -> None:
    """One that is there even while it is empty."""
    if isinstance(folder, Path):
        folder.mkdir(exist_ok=True)
        sync(folder.parent)
    else:
        (folder / ".folder").write_bytes(b"")


def remove_folder(folder: Location) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        for name in names_if_any(folder):
            (folder / name).unlink(missing_ok=True)


def sync(path: Location) -> None:
    """Make a file, or a folder's list of names, survive a loss of power."""
    if isinstance(path, Url):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # some shared folders cannot be synced
            raise
    finally:
        os.close(descriptor)


def read_from(path: Location, offset: int) -> bytes:
    if isinstance(path, Url):
        return path.read_bytes()[offset:]
    with path.open("rb") as file:
        file.seek(offset)
        return file.read()


def fetch(path: Location) -> BinaryIO:
    """Open a file to read or map. One in a bucket is first copied to a temporary file."""
    if isinstance(path, Path):
        return path.open("rb")
    path.download(file := tempfile.TemporaryFile())  # noqa: SIM115
    return file


@contextmanager
def replacing(
    path: Location, *, scratch: Location | None = None, synced_from: int = 0
) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is whole. On a disk it grows in `scratch`."""
    if isinstance(path, Url):
        with tempfile.TemporaryFile() as copy:
            yield copy
            path.upload(copy)
        return
    draft = _draft(path, scratch)
    try:
        with draft.open("wb") as file:
            yield file
            synced = file.tell() >= synced_from
        if synced:
            sync(draft)
        draft.replace(path)
        if synced:
            sync(path.parent)
    finally:
        with suppress(OSError):  # or it would hide the first error
            draft.unlink()


@contextmanager
def appending(path: Location) -> Iterator[BinaryIO]:
    """It can be read and cut too. In a bucket, all of it is fetched and put back."""
    if isinstance(path, Path):
        with path.open("a+b") as file:
            yield file
        return
    copy = io.BytesIO()
    with suppress(FileNotFoundError):
        copy.write(path.read_bytes())
    yield copy
    path.write_bytes(copy.getvalue())


def create(path: Location, data: bytes) -> None:
    """Write a file unless it is there. Of several processes, the first one's counts."""
    if isinstance(path, Url):
        path.create(data)
        return
    with replacing(draft := _draft(path)) as file:
        file.write(data)
    try:
        link(draft, path)
        sync(path.parent)
    finally:
        draft.unlink()


def link(source: Location, target: Location) -> None:
    """Give a file that never changes a second name, or else a copy. One that is there stays."""
    if isinstance(source, Url) and isinstance(target, Url) and source.bucket == target.bucket:
        target.copy_from(source)
        return
    if isinstance(source, Path) and isinstance(target, Path):
        with suppress(OSError):
            os.link(source, target)
            return
    if not target.exists():
        with fetch(source) as old, replacing(target) as new:
            shutil.copyfileobj(old, new)


def alias(files: Sequence[Location], target: Location) -> None:
    """Put a folder with these files in the place of `target`. It fails once the last is gone."""
    last = files[-1]
    if isinstance(target, Url):
        for file in files:
            link(file, target / file.name)
        return
    (draft := _draft(target, last.parent)).mkdir()  # so what a crash leaves goes with that folder
    for file in files:
        link(file, draft / file.name)
    sync(draft)
    replaced, there = _draft(target, last.parent), target / last.name
    if there.exists() and there.read_bytes() == last.read_bytes():
        replaced = draft
    else:
        if target.exists():
            target.rename(replaced)
        draft.rename(target)
    sync(target.parent)
    remove_folder(replaced)


def _draft(path: Path, scratch: Location | None = None) -> Path:
    folder = scratch if isinstance(scratch, Path) else path.parent
    return folder / f".{path.name[:100]}.{secrets.token_hex(4)}"
