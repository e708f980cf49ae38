"""Writes and reads safetensors files a piece at a time.

The library needs all tensors at once to write, and maps a file to read, which counts against the
process's memory.
"""

import json
import math
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.manifest import present
from shoal.tensors.blocks import numpy_dtype, raw

DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint64": "U64",
    "uint32": "U32",
    "uint16": "U16",
    "uint8": "U8",
    "bool": "BOOL",
}


class Chunked(NamedTuple):
    """Values that are never in memory at once."""

    dtype: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[NDArray[Any]]]

    @classmethod
    def of(cls, values: "NDArray[Any] | Chunked") -> "Chunked":
        if isinstance(values, Chunked):
            return values
        return cls(values.dtype.name, (values.size,), lambda: [values])


class Stored(NamedTuple):
    """A tensor in a checkpoint's file. Reading raises ShoalError once that has been pruned."""

    path: Path
    offset: int
    dtype: str
    shape: Sequence[int]
    map_file: Callable[[], NDArray[np.uint8]]  # once for all of its tensors: a map holds it open

    def read(self, start: int, out: NDArray[Any]) -> None:
        """Fill a contiguous array of the same dtype, from an element of the flattened tensor on."""
        with present(self.path), self.path.open("rb") as file:
            file.seek(self.offset + start * out.itemsize)
            file.readinto(raw(out))

    def rows(self, span: slice) -> NDArray[Any]:
        out = np.empty((span.stop - span.start, *self.shape[1:]), self.dtype)
        self.read(span.start * out[0].size, out)
        return out

    def mapped(self) -> NDArray[Any]:
        with present(self.path):
            return np.ndarray(self.shape, self.dtype, self.map_file(), self.offset)


def read_header(path: Path) -> dict[str, Stored]:
    """The file must be known to be sound. Tensors of other dtypes than DTYPES are left out."""
    with present(path), path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
    map_file = cache(lambda: np.memmap(path, np.uint8, "r"))
    names = {code: numpy_dtype(name).name for name, code in DTYPES.items()}
    return {
        key: Stored(path, 8 + length + entry["data_offsets"][0], dtype, entry["shape"], map_file)
        for key, entry in header.items()
        if key != "__metadata__" and (dtype := names.get(entry["dtype"]))
    }


def write_tensors(file: BinaryIO, tensors: Mapping[str, Chunked], **metadata: str) -> int:
    """Return the CRC-32 of all that was written."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"} | metadata}
    # Wider dtypes come first, for alignment.
    in_order, end = (
        sorted(tensors.items(), key=lambda item: -numpy_dtype(item[1].dtype).itemsize),
        0,
    )
    for key, (dtype, shape, _) in in_order:
        start, end = end, end + math.prod(shape) * numpy_dtype(dtype).itemsize
        header[key] = {"dtype": DTYPES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = struct.pack("<Q", len(text)) + text
    file.write(head)
    crc = zlib.crc32(head)
    for _, tensor in in_order:
        for chunk in tensor.chunks():
            data = raw(np.ascontiguousarray(chunk))
            file.write(data)
            crc = zlib.crc32(data, crc)
    return crc
