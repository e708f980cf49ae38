"""From the paths, globs and folders that a user names to a list of files."""

import glob
import os
import re
from collections.abc import Iterable

from shoal.errors import ShoalError

PathLike = str | os.PathLike[str]


def find_files(sources: PathLike | Iterable[PathLike]) -> tuple[str, ...]:
    """Absolute paths, in the order given. Matches of a glob or folder are sorted by name."""
    listed = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not listed:
        raise ShoalError("The dataset names no files. Pass a path, a glob or a folder.")
    # A file that two globs both match is still one file.
    return tuple(dict.fromkeys(file for source in listed for file in _expand(os.fspath(source))))


def _expand(source: str) -> list[str]:
    if re.match(r"\w+://", source):
        raise ShoalError(f"{source!r} is a URL. Mount or copy the files, and pass their path.")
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
    return name.startswith(".") or name.endswith(".crc") or name in ("_SUCCESS", "__MACOSX")
