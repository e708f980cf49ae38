"""The list of a stream's files that could not be trained. It is beside the log."""

from collections.abc import Mapping

import msgspec

from shoal.files import Location, replacing

_FILE = "set-aside.json"
_MOST_LISTED = 10_000


class SetAside(msgspec.Struct, frozen=True):
    epoch: int  # of the segment that it would have been in
    reason: str


def read_set_aside(folder: Location) -> dict[str, SetAside]:
    """By path, oldest first."""
    try:
        return msgspec.json.decode((folder / _FILE).read_bytes(), type=dict[str, SetAside])
    except (FileNotFoundError, msgspec.DecodeError):  # the next master tries each file again
        return {}


def write_set_aside(folder: Location, files: Mapping[str, SetAside]) -> None:
    with replacing(folder / _FILE) as file:
        file.write(msgspec.json.encode(dict(list(files.items())[-_MOST_LISTED:])))
