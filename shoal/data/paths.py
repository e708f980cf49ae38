"""From the paths, globs and folders that a user names to a list of files."""

import glob
import os
import re
from collections.abc import Iterable

from shoal.data import storage
from shoal.errors import ShoalError

PathLike = str | os.PathLike[str]

_MARKERS = ("_SUCCESS", "_metadata", "_common_metadata", "__MACOSX")


def find_files(sources: PathLike | Iterable[PathLike]) -> tuple[str, ...]:
    """Absolute paths and URLs, in the order given. Matches of a glob or folder are sorted by name."""
    listed = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not listed:
        raise ShoalError("The dataset names no files. Pass a path, a glob or a folder.")
    # A file that two globs both match is still one file.
    return tuple(dict.fromkeys(file for source in listed for file in _expand(os.fspath(source))))


def _expand(source: str) -> list[str]:
    source = source.removeprefix("file://")
    if storage.is_url(source):
        return _expand_url(source)
    path = os.path.expanduser(source)
    # A name that exists is never a pattern, whatever brackets it holds.
    if os.path.exists(path):
        matches = [path]
    else:
        matches = [m for m in glob.glob(path, recursive=True) if not _is_marker(m)]
    files = [file for match in matches for file in _walk(os.path.abspath(match))]
    if not files:
        raise ShoalError(
            f"No file matches {source!r}, looking from {os.getcwd()!r}. "
            "Check the path, and that every machine of the job sees it."
        )
    for file in files:
        if not os.path.isfile(file):
            raise ShoalError(f"{file!r} is not a regular file. Leave it out of the dataset.")
        if re.search("[\ud800-\udfff]", file):
            raise ShoalError(f"The name of {file!r} is not UTF-8. Rename the file.")
    return sorted(files)


def _expand_url(url: str) -> list[str]:
    system, path = storage.filesystem(url)
    system.invalidate_cache()

    def expand() -> list[str]:
        if system.isfile(path):
            return [url]
        named = not glob.has_magic(path) or system.isdir(path)
        matches = {path: {}} if named else system.glob(path, detail=True)
        files = []
        for match in (m for m in matches if named or not _is_marker(m)):
            found = [match] if matches[match].get("type") == "file" else system.find(match)
            files += [
                f for f in found if not any(map(_is_marker, f.removeprefix(match).split("/")))
            ]
        # What follows "::" says where an archive is. Consoles leave an object "name/" for a folder.
        outer = "".join(url.partition("::")[1:])
        return sorted(system.unstrip_protocol(f) + outer for f in files if not f.endswith("/"))

    try:
        files = storage.retried(expand)
    except OSError as error:
        raise ShoalError(f"Cannot list {url!r}: {error}. Check the URL and your access.") from None
    if not files:
        raise ShoalError(f"No file matches {url!r}. Check the URL and your access.")
    return files


def _walk(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    try:
        names = [name for name in os.listdir(path) if not _is_marker(name)]
    except OSError as error:
        raise ShoalError(f"Cannot list {path!r}: {error.strerror}. Check its rights.") from None
    return [file for name in names for file in _walk(os.path.join(path, name))]


def _is_marker(path: str) -> bool:
    """What Spark, Hadoop and desktops leave beside data."""
    name = os.path.basename(path)
    return name.startswith(".") or name.endswith(".crc") or name in _MARKERS
