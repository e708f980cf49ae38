"""One look at what a stream watches: its files, and what Spark's markers say of each."""

import glob
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from shoal import urls
from shoal.data import storage
from shoal.data.paths import is_hidden, is_marker, kind_of, url_of
from shoal.data.stream.arrivals import Found
from shoal.errors import as_storage_error

Names = tuple[str, ...]  # of a path, below the folder that is listed

_SUCCESS, _TEMPORARY = "_SUCCESS", "_temporary"
_PART = re.compile(r"part-([mr]-)?[0-9]{5}")  # how Spark and Hadoop begin the names of theirs
_UNFINISHED = re.compile(r".*(\.(tmp|temp|part|partial|crdownload|inprogress|_COPYING_)|~)", re.S)


class _Entry(NamedTuple):
    path: str
    names: Names
    version: storage.Version
    time: float


def look(watched: Sequence[str], job_dir: str) -> list[Found]:
    """Raises StorageError. A path that is not there has no files."""
    found: dict[str, Found] = {}
    for source in watched:
        with as_storage_error(repr(source)):
            pattern, entries = (_list_remote if urls.is_url(source) else _list_local)(source)
        markers = _Markers(entries)
        for entry in entries:
            if _is_data(entry, pattern) and not entry.path.startswith(f"{job_dir}/"):
                version = zlib.crc32(repr(tuple(entry.version)).encode())
                found[entry.path] = Found(
                    entry.path, version, entry.version.size, entry.time, markers.finished(entry)
                )
    return list(found.values())


def missing(watched: Sequence[str]) -> list[str]:
    """Those whose folder is not there. In a bucket, that is the same as an empty one."""
    local = (source for source in watched if not urls.is_url(source))
    return [source for source in local if not os.path.exists(_split(source, os.path.exists)[0])]


class _Markers:
    def __init__(self, entries: Sequence[_Entry]) -> None:
        self._succeeded = {e.names[:-1]: e.time for e in entries if e.names[-1:] == (_SUCCESS,)}
        self._writing = {
            e.names[: e.names.index(_TEMPORARY)] for e in entries if _TEMPORARY in e.names
        }
        # The folders in which some folder has succeeded, so that the others are expected to.
        self._in_use = {folder[:-1] for folder in self._succeeded if folder}

    def finished(self, entry: _Entry) -> bool | None:
        """None if they say nothing of it."""
        folders = [entry.names[:depth] for depth in range(len(entry.names))]
        times = [self._succeeded[folder] for folder in folders if folder in self._succeeded]
        if times and max(times) >= entry.time:
            return True
        expected = not times and not self._in_use.isdisjoint(folders[:-1])
        awaited = expected or not self._writing.isdisjoint(folders)
        return False if awaited and _PART.match(entry.names[-1]) else None


def _is_data(entry: _Entry, pattern: Names) -> bool:
    names = entry.names
    if not _matches(names, pattern) or is_marker(entry.path, names):
        return False
    # The user means a hidden name if the pattern begins with its underscore.
    meant = bool(pattern) and is_hidden(pattern[0])
    return not any(is_hidden(name) or _UNFINISHED.fullmatch(name) for name in names[meant:])


def _matches(names: Names, pattern: Names, *, so_far: bool = False) -> bool:
    """Whether the path, or a folder above it, does. With `so_far`, whether one below it may."""
    if not (names and pattern):
        return so_far or not pattern
    if pattern[0] == "**":
        rests = (names[at:] for at in range(len(names) + 1))
        return any(_matches(rest, pattern[1:], so_far=so_far) for rest in rests)
    return fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:], so_far=so_far)


def _split(path: str, exists: Callable[[str], object]) -> tuple[str, Names]:
    """A folder, and a pattern for what is below it. A name that exists is never a pattern."""
    names = path.split("/")
    for depth, name in enumerate(names):
        if glob.has_magic(name) and not exists("/".join(names[: depth + 1])):
            return "/".join(names[:depth]) or "/", tuple(names[depth:])
    return path, ()


def _list_local(source: str) -> tuple[Names, list[_Entry]]:
    root, pattern = _split(source, os.path.exists)
    return pattern, list(_walk(root, (), pattern))


def _walk(root: str, names: Names, pattern: Names) -> Iterator[_Entry]:
    """What may not be opened is given as a file, so that it is set aside and reported."""
    path = os.path.join(root, *names)
    if names and os.path.islink(path) and _adds_nothing(path, root, pattern):
        return
    with suppress(FileNotFoundError, NotADirectoryError):
        try:
            facts = os.stat(path)
            entered = stat.S_ISDIR(facts.st_mode) and not (names and is_marker(path, names[-1:]))
            inside = os.listdir(path) if entered else []
        except PermissionError:
            if not names:
                raise
            yield _Entry(path, names, storage.Version(1, ""), 0.0)
            return
        if stat.S_ISREG(facts.st_mode) or names[-1:] == (_TEMPORARY,):
            yield _Entry(path, names, storage.local_version(facts), facts.st_mtime)
        for name in inside:
            if name in (_SUCCESS, _TEMPORARY) or _matches((*names, name), pattern, so_far=True):
                yield from _walk(root, (*names, name), pattern)


def _adds_nothing(link: str, root: str, pattern: Names) -> bool:
    """Whether it is broken, or its target is found anyway, as that of "latest" is."""
    target = Path(os.path.realpath(os.path.dirname(link)), os.readlink(link))
    first_hop, inside = Path(os.path.realpath(target.parent), target.name), os.path.realpath(root)
    places = (place for place in (first_hop, Path(os.path.realpath(link))) if place.name != "..")
    return not os.path.exists(link) or any(
        _matches(names, pattern, so_far=True) and not any(name[0] in "._" for name in names)
        for names in (p.relative_to(inside).parts for p in places if p.is_relative_to(inside))
    )


def _list_remote(url: str) -> tuple[Names, list[_Entry]]:
    system, path = urls.filesystem(url)
    system.invalidate_cache()
    root, pattern = storage.retried(lambda: _split(path, lambda inner: kind_of(system, inner)))
    entries = []
    for file, info in storage.retried(lambda: system.find(root, detail=True)).items():
        names = tuple(filter(None, file.removeprefix(root).split("/")))
        # Consoles leave an object "name/" for a folder.
        if not file.endswith("/") or names[-1:] == (_TEMPORARY,):
            version = storage.remote_version(info)
            entries.append(_Entry(url_of(file, url), names, version, _time_in(info)))
    return pattern, entries


def _time_in(info: Mapping[str, Any]) -> float:
    """Each file system has its own name and type for it."""
    value = next((info[key] for key in storage.TIME_KEYS if key in info), 0.0)
    value = datetime.fromisoformat(value) if isinstance(value, str) else value
    return value.timestamp() if isinstance(value, datetime) else float(value)
