"""Paddle's parameter tar, which docs/checkpoints.md describes. Nothing is unpacked to disk."""

import gzip
import io
import math
import posixpath
import struct
import tarfile
import zlib
from collections.abc import Iterable
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from shoal.errors import ShoalError
from shoal.files import Location
from shoal.proto.paddle_pb2 import PaddleParameter

GZIP_MAGIC = b"\x1f\x8b"
_HEADER = struct.Struct("<IIQ")  # version 0, 4 bytes to a value, and their count
_CONFIG = ".protobuf"
_SMALL_BYTES = 1 << 20  # the most for a config, or for a header of the archive's own
_MOST_MEMBERS = 200_000


class Parameter(NamedTuple):
    dims: tuple[int, ...]
    values: NDArray[np.float32] | None  # flat; None if there are more than were asked for


class _Capped(io.BufferedReader):
    """tarfile reads an extended header whole, at whatever size the archive claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _SMALL_BYTES:
            raise ValueError(f"a header claims {size} bytes")
        return super().read(size)


def read_tar(file: BinaryIO, path: Location, most_values: int) -> dict[str, Parameter]:
    zipped = file.read(2) == GZIP_MAGIC
    file.seek(0)
    raw: Any = gzip.GzipFile(fileobj=file) if zipped else file
    try:
        with _Capped(raw) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            parameters = _read_members(archive, most_values)
            # tarfile takes a cut header for the end, and gzip checks its sum last. Paddle itself
            # writes no end mark.
            stream.seek(archive.offset)
            if any(stream.read(_SMALL_BYTES)[: tarfile.BLOCKSIZE]):
                raise ValueError("it is cut short")
            return parameters
    except (tarfile.TarError, ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ShoalError(
            f"{str(path)!r} is not a whole Paddle parameter tar: {error}. Copy it again."
        ) from None


def write_tar(file: BinaryIO, parameters: Iterable[tuple[str, NDArray[Any]]]) -> None:
    """Matrices must be in Paddle's order already."""
    with tarfile.open(fileobj=file, mode="w|") as archive:
        for name, values in parameters:
            dims = values.shape if values.ndim > 1 else (1, values.size)
            config = PaddleParameter(name=name, size=values.size, dims=dims)
            data = _HEADER.pack(0, 4, values.size) + values.astype("<f4").tobytes()
            for suffix, content in (("", data), (_CONFIG, config.SerializeToString())):
                member = tarfile.TarInfo(name + suffix)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def _read_members(archive: tarfile.TarFile, most_values: int) -> dict[str, Parameter]:
    stored: dict[str, tuple[int, NDArray[np.float32] | None]] = {}
    dims: dict[str, tuple[int, ...]] = {}
    for number, member in enumerate(archive):
        name = posixpath.normpath(member.name)
        if number > _MOST_MEMBERS:
            raise ValueError(f"it has over {_MOST_MEMBERS} members")
        if member.isdir() or posixpath.basename(name).startswith("._"):  # macOS adds these
            continue
        if not member.isreg() or not (content := archive.extractfile(member)):
            raise ValueError(f"{name!r} is not a file")
        if name.endswith(_CONFIG):
            dims[name.removesuffix(_CONFIG)] = _read_dims(name, member.size, content)
        else:
            stored[name] = _read_values(name, member.size, content, most_values)
    if odd := sorted(stored.keys() ^ dims.keys()):
        raise ValueError(f"it has only one of {odd[0]!r} and {odd[0] + _CONFIG!r}")
    for name, (count, _) in stored.items():
        if dims[name] and math.prod(dims[name]) != count:
            raise ValueError(f"{name!r} has {count} values for dimensions {list(dims[name])}")
    return {n: Parameter(dims[n] or (count,), values) for n, (count, values) in stored.items()}


def _read_dims(name: str, size: int, content: IO[bytes]) -> tuple[int, ...]:
    if size > _SMALL_BYTES:
        raise ValueError(f"{name!r} is oversized, at {size} bytes")
    try:
        return tuple(PaddleParameter.FromString(content.read(size)).dims)
    except DecodeError:
        raise ValueError(f"{name!r} describes no parameter") from None


def _read_values(
    name: str, size: int, content: IO[bytes], most_values: int
) -> tuple[int, NDArray[np.float32] | None]:
    version, width, count = _HEADER.unpack(content.read(_HEADER.size).ljust(_HEADER.size, b"?"))
    if (version, width) != (0, 4):
        raise ValueError(f"{name!r} is not a parameter of float32 values")
    if size != _HEADER.size + 4 * count:
        kind = "cut" if size < _HEADER.size + 4 * count else "oversized"
        raise ValueError(f"{name!r} is {kind}: it has {size} bytes for {count} values")
    if count > most_values:
        return count, None
    data = bytearray()
    while more := content.read(_SMALL_BYTES // 2):
        data += more
    return count, np.frombuffer(data, "<f4")
