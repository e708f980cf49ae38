"""A checkpoint's manifest. It is written last: a folder without one is not a checkpoint."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shoal.cluster.store.messages import decode, encode
from shoal.errors import ShoalError
from shoal.files import replacing, sync
from shoal.proto import job_pb2

FORMAT_VERSION = 2
MANIFEST = "manifest.json"


class DamagedError(ShoalError):
    def __init__(self, path: Path, why: str) -> None:
        super().__init__(f"{str(path)!r} is damaged: {why}")


@contextmanager
def present(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DamagedError(path, "it is missing") from None


def write_manifest(folder: Path, manifest: job_pb2.Manifest) -> None:
    """The parts must have been synced."""
    fields = json.loads(encode(manifest)) | {"format_version": FORMAT_VERSION}
    for file in fields["files"]:
        del file["index"]
    sync(folder)
    with replacing(folder / MANIFEST) as out:
        out.write(json.dumps(fields | {"crc32": _checksum(fields)}, indent=1).encode())
    sync(folder.parent)


def read_manifest(folder: Path) -> job_pb2.Manifest:
    path = folder / MANIFEST
    try:
        with present(path):
            fields = json.loads(text := path.read_bytes())
        if fields.pop("crc32") != _checksum(fields):
            raise DamagedError(path, "its checksum is wrong")
    except (ValueError, KeyError, AttributeError, TypeError):
        raise DamagedError(path, "it is not a manifest") from None
    if fields["format_version"] > FORMAT_VERSION:
        raise ShoalError(
            f"{str(path)!r} has format version {fields['format_version']}, and this Shoal reads "
            f"up to {FORMAT_VERSION}. Upgrade Shoal."
        )
    return decode(text, job_pb2.Manifest)


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
