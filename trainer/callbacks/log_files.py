"""The files of a job's log, which trainers write in turn and which follow its rollbacks."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shoal.files import Location, appending, replacing

_WRITER = Path(".locks", "log")  # says which generation wrote last
_TAIL_BYTES = 1 << 16


def append(
    job_dir: Location,
    generation: tuple[str, int],
    files: Sequence[Path | None],
    which: int,
    line: Mapping[str, Any],
) -> bool:
    """Add a line to one of the files. False if it is there already, or has been rolled back.

    Lines of one step are written in the order of `files`.
    """
    job_id, last = "", 0
    with suppress(FileNotFoundError):
        job_id, last = json.loads((job_dir / _WRITER).read_bytes())
    if job_id == generation[0] and last > generation[1]:
        return False
    paths = [job_dir / file if file and not file.is_absolute() else file for file in files]
    if (job_id, last) != generation:
        for number, path in enumerate(paths):
            if path and path.exists():
                _cut(path, line["step"] + (number < which))
        (job_dir / _WRITER).parent.mkdir(exist_ok=True)
        with replacing(job_dir / _WRITER) as writer:
            writer.write(json.dumps(generation).encode())
    if not (path := paths[which]):
        return True
    path.parent.mkdir(parents=True, exist_ok=True)
    with appending(path) as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        tail = file.read()
        if tail and _step(tail.rstrip().rpartition(b"\n")[2]) >= line["step"]:
            return False
        start = b"\n" if tail and not tail.endswith(b"\n") else b""
        file.write(start + json.dumps(line).encode() + b"\n")
    return True


def _cut(path: Location, step: int) -> None:
    """Remove the lines from this step on."""
    with appending(path) as file:
        file.seek(0)
        while line := file.readline():
            if _step(line) >= step:
                file.truncate(file.tell() - len(line))
                return


def _step(line: bytes) -> int:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return -1
