"""Writing files so that a crash leaves the old one or the new one."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def sync(path: Path) -> None:
    """Make a file, or a folder's list of names, survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # some shared folders cannot be synced
            raise
    finally:
        os.close(descriptor)


def link(source: Path, target: Path) -> None:
    """Give a file that never changes a second name, or a copy where the storage has no links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(target)


@contextmanager
def replacing(path: Path, *, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is whole. It grows in `scratch`."""
    draft = (scratch or path.parent) / f".{path.name}.{secrets.token_hex(4)}"
    try:
        with draft.open("wb") as file:
            yield file
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        with suppress(OSError):  # or it would hide the first error
            draft.unlink()
