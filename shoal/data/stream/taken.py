"""The files that a stream has taken, in 12 bytes each: hashes of its name and its version. Pure."""

import hashlib
from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from shoal.data.stream.arrivals import Found

_ENTRY = np.dtype([("name", "<u8"), ("version", "<u4")])


class TakenFiles:
    def __init__(self, packed: bytes = b"") -> None:
        self._entries = np.frombuffer(packed, _ENTRY).copy()  # in order of name

    def __len__(self) -> int:
        return len(self._entries)

    def packed(self) -> bytes:
        return self._entries.tobytes()

    def add(self, paths: Sequence[str], versions: Sequence[int]) -> None:
        new = np.empty(len(paths), _ENTRY)
        new["name"], new["version"] = _hashes(paths), versions
        new.sort()
        places = np.searchsorted(self._entries["name"], new["name"])
        self._entries = np.insert(self._entries, places, new)

    def sift(self, files: Sequence[Found]) -> tuple[list[Found], list[str]]:
        """Those that are not taken, and the others that have changed since that was last asked."""
        if not len(self):
            return list(files), []
        names, entries = _hashes([file.path for file in files]), self._entries
        versions = np.array([file.version for file in files], np.uint32)
        places = np.searchsorted(entries["name"], names).clip(max=len(self) - 1)
        taken = entries["name"][places] == names
        changed = np.flatnonzero(taken & (entries["version"][places] != versions))
        entries["version"][places[changed]] = versions[changed]
        return list(compress(files, ~taken)), [files[at].path for at in changed.tolist()]


def _hashes(paths: Sequence[str]) -> NDArray[np.uint64]:
    encoded = (path.encode(errors="surrogateescape") for path in paths)
    return np.frombuffer(b"".join(hashlib.sha256(name).digest()[:8] for name in encoded), "<u8")
