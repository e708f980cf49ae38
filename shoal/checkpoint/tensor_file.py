"""Writes safetensors files a tensor at a time, with a checksum. The library needs all at once."""

import json
import math
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}


class Slot(NamedTuple):
    key: str
    dtype: str
    shape: Sequence[int]


def write_tensors(file: BinaryIO, slots: Sequence[Slot], arrays: Iterable[NDArray[Any]]) -> int:
    """Return the CRC-32 of all that was written. Wider dtypes must come first, for alignment."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, dtype, shape in slots:
        start, end = end, end + math.prod(shape) * np.dtype(dtype).itemsize
        header[key] = {"dtype": DTYPES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = struct.pack("<Q", len(text)) + text
    file.write(head)
    crc = zlib.crc32(head)
    for array in arrays:
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        file.write(raw)
        crc = zlib.crc32(raw, crc)
    return crc


def widest_first(slot: Slot) -> int:
    return -np.dtype(slot.dtype).itemsize
