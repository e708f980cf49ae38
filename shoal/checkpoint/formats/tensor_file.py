"""Writes and reads safetensors files a piece at a time.

The library needs all tensors at once to write, and maps a file to read, which counts against the
process's memory.
"""

import json
import math
import os
import struct
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.errors import as_storage_error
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


class TensorFile:
    """It stays open while any of its tensors is in use, so it outlasts its checkpoint."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        weakref.finalize(self, file.close)

    def checksum(self) -> tuple[int, int]:
        """The file's size and CRC-32."""
        crc, size, block = 0, 0, memoryview(bytearray(1 << 20))
        while count := os.preadv(self._file.fileno(), [block], size):
            crc, size = zlib.crc32(block[:count], crc), size + count
        return size, crc

    def tensors(self) -> dict[str, "Stored"]:
        """The file must be known to be sound. Tensors of other dtypes than DTYPES are left out."""
        (length,) = struct.unpack("<Q", os.pread(self._file.fileno(), 8, 0))
        header = json.loads(os.pread(self._file.fileno(), length, 8))
        names = {code: numpy_dtype(name).name for name, code in DTYPES.items()}
        return {
            key: Stored(self, 8 + length + entry["data_offsets"][0], dtype, entry["shape"])
            for key, entry in header.items()
            if key != "__metadata__" and (dtype := names.get(entry["dtype"]))
        }

    def read(self, offset: int, out: memoryview) -> None:
        while out:  # one call reads under 2 GiB
            with as_storage_error("a checkpoint"):
                if not (count := os.preadv(self._file.fileno(), [out], offset)):
                    raise OSError("a file has been cut short")
            offset, out = offset + count, out[count:]

    @cached_property
    def mapped(self) -> NDArray[np.uint8]:
        return np.memmap(self._file, np.uint8, "r")


@dataclass(frozen=True)
class Stored:
    """A tensor in a checkpoint's file."""

    file: TensorFile
    offset: int
    dtype: str
    shape: Sequence[int]

    def read(self, start: int, out: NDArray[Any]) -> None:
        """Fill a contiguous array of the same dtype, from an element of the flattened tensor on."""
        self.file.read(self.offset + start * out.itemsize, raw(out))

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        out = np.empty((rows.stop - rows.start, *self.shape[1:]), self.dtype)
        self.read(rows.start * math.prod(self.shape[1:]), out)
        return out

    def mapped(self) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, self.file.mapped, self.offset)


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
