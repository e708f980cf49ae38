"""A checkpoint's manifest. It is written last: a folder without one is not a checkpoint."""

import copy
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from shoal.cluster.store.messages import decode, encode
from shoal.errors import ShoalError, as_storage_error
from shoal.files import Location, names, replacing, sync
from shoal.proto import job_pb2

FORMAT_VERSION = 6
MANIFEST = "manifest.json"
_SKIPS, _SKIPS_CHECKSUM = "skips.bin", "skips_crc32"


class DamagedError(ShoalError):
    def __init__(self, path: Location, why: str) -> None:
        super().__init__(f"{str(path)!r} is damaged: {why}")


@contextmanager
def present(path: Location, folder: Location) -> Iterator[None]:
    """A file is missing only if its checkpoint's folder can be listed. Or this raises StorageError."""
    with as_storage_error(f"the checkpoint {str(folder)!r}"):
        try:
            yield
        except FileNotFoundError:
            if path.name in names(folder):
                raise
            raise DamagedError(path, "it is missing") from None


def homes_of(manifest: job_pb2.Manifest) -> dict[str, str]:
    """A checkpoint's files but for its manifest, each with the checkpoint that it was written for."""
    own = [part.file for part in manifest.parts] + [_SKIPS] * bool(manifest.ledger.skips)
    return dict.fromkeys(own, manifest.home) | {f.part.file: f.home for f in manifest.rows}


class Locator:
    """A checkpoint's file is beside its manifest, or else in its home, a folder beside that one."""

    def __init__(self, folder: Location, homes: Mapping[str, str]) -> None:
        self.folder, self._homes = folder, homes
        with as_storage_error(f"the checkpoint {str(folder)!r}"):
            self._beside = set(names(folder))

    def path(self, file: str) -> Location:
        home = file not in self._beside and PurePath(self._homes.get(file, "")).name
        return (self.folder.parent / home if home else self.folder) / PurePath(file).name


def write_manifest(folder: Location, manifest: job_pb2.Manifest) -> None:
    """The parts must have been synced."""
    lean, more = copy.copy(manifest), {"format_version": FORMAT_VERSION}
    lean.home = folder.name
    if manifest.ledger.skips:
        lean.ledger.ClearField("skips")
        packed = zlib.compress(job_pb2.Ledger(skips=manifest.ledger.skips).SerializeToString(), 1)
        with replacing(folder / _SKIPS) as out:
            out.write(packed)
        more[_SKIPS_CHECKSUM] = zlib.crc32(packed)
    fields = json.loads(encode(lean)) | more
    for file in fields["files"]:
        del file["index"]
    sync(folder)
    with replacing(folder / MANIFEST) as out:
        out.write(json.dumps(fields | {"crc32": _checksum(fields)}, indent=1).encode())
    sync(folder.parent)


def read_manifest(folder: Location) -> job_pb2.Manifest:
    path = folder / MANIFEST
    try:
        with present(path, folder):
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
    manifest = decode(text, job_pb2.Manifest)
    if _SKIPS_CHECKSUM in fields:  # until version 3 they were in the manifest
        with present(path := Locator(folder, {_SKIPS: manifest.home}).path(_SKIPS), folder):
            packed = path.read_bytes()
        if zlib.crc32(packed) != fields[_SKIPS_CHECKSUM]:
            raise DamagedError(path, "its checksum is wrong")
        manifest.ledger.MergeFromString(zlib.decompress(packed))
    return manifest


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
