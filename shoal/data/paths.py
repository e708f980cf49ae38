"""From the paths, globs and folders that a user names to a list of files."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from shoal import urls
from shoal.data import storage
from shoal.errors import ShoalError
from shoal.process.logs import log

PathLike = str | os.PathLike[str]

_DELTA_LOG = "_delta_log"
# What Spark, Hadoop and desktops are known to leave beside data.
_MARKER = re.compile(
    r"\..*|.*\.crc|.*_\$folder\$|__MACOSX|_(SUCCESS|temporary|(common_|spark_)?metadata|(committed|started)_.*)",
    re.DOTALL,
)


def find_files(sources: PathLike | Iterable[PathLike]) -> tuple[str, ...]:
    """Absolute paths and URLs, in the order given. Matches of a glob or folder are sorted by name."""
    # A file that two globs both match is still one file.
    return tuple(dict.fromkeys(file for source in as_list(sources) for file in _expand(source)))


def as_list(sources: PathLike | Iterable[PathLike]) -> list[str]:
    listed = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not listed:
        raise ShoalError("The dataset names no files. Pass a path, a glob or a folder.")
    return [os.fspath(source).removeprefix("file://") for source in listed]


def _expand(source: str) -> list[str]:
    if urls.is_url(source):
        return _expand_url(source)
    path = os.path.expanduser(source)
    # A name that exists is never a pattern, whatever brackets it holds.
    if os.path.exists(path):
        matches = [path]
    else:
        named = _named_part(path)
        matches = [m for m in glob.glob(path, recursive=True) if _is_data(m, named)]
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
    system, path = urls.filesystem(url)
    system.invalidate_cache()

    def expand() -> list[str]:
        if (kind := kind_of(system, path)) == "file":
            return [url]
        if kind:
            named, matches = f"{path.rstrip('/')}/", {path: {"type": kind}}
        else:
            named = _named_part(path)
            matches = system.glob(path, detail=True) if glob.has_magic(path) else {}
        found = (
            [match] if info.get("type") == "file" else system.find(match)
            for match, info in matches.items()
        )
        # Consoles leave an object "name/" for a folder.
        files = (f for each in found for f in each if not f.endswith("/") and _is_data(f, named))
        return sorted(url_of(file, url) for file in files)

    try:
        files = storage.retried(expand)
    except OSError as error:
        raise ShoalError(f"Cannot list {url!r}: {error}. Check the URL and your access.") from None
    if not files:
        raise ShoalError(f"No file matches {url!r}. Check the URL and your access.")
    return files


def kind_of(system: Any, path: str) -> str:
    """Empty if nothing is there. fsspec's own isfile() would say no to any error."""
    try:
        return str(system.info(path)["type"])
    except FileNotFoundError as error:
        if not storage.is_refusal(error):
            raise
        return ""


def url_of(file: str, listed: str) -> str:
    """Some file systems take the host out of a path. What follows "::" says where an archive is."""
    (system, path), (inner, *outer) = urls.filesystem(listed), listed.partition("::")
    host = re.fullmatch(r"(.+?://[^/]+)(.*)", inner, re.DOTALL)
    lost_host = host and host[2].strip("/") == path.strip("/")
    whole = f"{host[1]}/{file.lstrip('/')}" if host and lost_host else system.unstrip_protocol(file)
    return "".join((whole, *outer))


def _walk(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    try:
        inside = [os.path.join(path, name) for name in os.listdir(path)]
    except OSError as error:
        raise ShoalError(f"Cannot list {path!r}: {error.strerror}. Check its rights.") from None
    return [file for each in inside if _is_data(each, f"{path}/") for file in _walk(each)]


def _named_part(pattern: str) -> str:
    return re.split(r"[*?[]", pattern)[0]


def _is_data(path: str, named: str) -> bool:
    """Going by the names that Shoal has found, after the start that the user has `named`."""
    folder, _, begun = named.rpartition("/")
    names = path.removeprefix(folder).strip("/").split("/")
    if is_marker(path, names):
        return False
    if hidden := any(map(is_hidden, names[bool(begun) :])):
        log.warning("leaves out %r for its leading underscore; to use it, name it", path)
    return not hidden


def is_marker(path: str, names: Sequence[str]) -> bool:
    """`names` are the last ones of `path`."""
    if _DELTA_LOG in names:
        raise ShoalError(
            f"{path.partition(_DELTA_LOG)[0]!r} is a Delta table, whose folder has the files of "
            "its old versions too. Pass the current ones: deltalake.DeltaTable(path).file_uris()."
        )
    return any(map(_MARKER.fullmatch, names))


def is_hidden(name: str) -> bool:
    """As for Spark, "_a=1" is a partition and not a hidden name."""
    return name[:1] == "_" and "=" not in name
