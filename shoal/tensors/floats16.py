"""float32 to 16 bits and back. Narrowing rounds to the nearest, and ties to even.

A finite value stays finite: one that is too large becomes the largest there is.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.tensors.blocks import numpy_dtype
from shoal.tensors.row_kernels import f32, kernel, key, scramble, u64
from shoal.tensors.rows import Ids, Values

Words = NDArray[np.uint32]
Halves = NDArray[np.uint16]
u32 = np.uint32

_INFINITY = 0x7F800000
# As float32's bits: the largest bf16, the largest fp16, and the least fp16 with all its digits.
_MOST_BF16, _MOST_FP16, _LEAST_NORMAL = 0x7F7F0000, 0x477FE000, 0x38800000
_BIAS_GAP = (127 - 15) << 23


@kernel
def to_bf16(words: Words, out: Halves) -> None:
    for i in range(words.size):
        size = u32(words[i] & u32(0x7FFFFFFF))
        held = min(size, u32(_MOST_BF16))
        half = u32(held + u32(0x7FFF) + (held >> u32(16) & u32(1))) >> u32(16)
        if size >= _INFINITY:
            half = u32(0x7F80 if size == _INFINITY else 0x7FC0)
        out[i] = half | words[i] >> u32(16) & u32(0x8000)


@kernel
def from_bf16(halves: Halves, out: Words) -> None:
    for i in range(halves.size):
        out[i] = u32(halves[i]) << u32(16)


@kernel
def to_fp16(words: Words, out: Halves) -> None:
    values = words.view(np.float32)
    for i in range(words.size):
        size = u32(words[i] & u32(0x7FFFFFFF))
        held = u32(min(size, u32(_MOST_FP16)) - u32(_BIAS_GAP))
        half = u32(held + u32(0xFFF) + (held >> u32(13) & u32(1))) >> u32(13)
        if size < _LEAST_NORMAL:  # there, fp16 counts in steps of 2 ** -24
            half = u32(np.int32(np.rint(abs(values[i]) * f32(2.0**24))))
        if size >= _INFINITY:
            half = u32(0x7C00 if size == _INFINITY else 0x7E00)
        out[i] = half | words[i] >> u32(16) & u32(0x8000)


_FP16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32).view(np.uint32)


@kernel
def from_fp16(halves: Halves, out: Words) -> None:
    for i in range(halves.size):
        out[i] = _FP16[halves[i]]


KERNELS = {"bf16": (to_bf16, from_bf16), "fp16": (to_fp16, from_fp16)}

# The dtypes that a table's weights may be stored in, and the largest value of each.
LARGEST = {"float32": np.inf, "float16": 65504.0, "bfloat16": float(u32(_MOST_BF16).view(f32))}


def widened(stored: NDArray[Any]) -> Values:
    """From a contiguous array in one of those dtypes."""
    if stored.dtype == f32:
        return stored
    values, widen = np.empty(stored.shape, f32), from_bf16 if stored.dtype == "u2" else from_fp16
    widen(stored.reshape(-1).view(np.uint16), values.reshape(-1).view(u32))
    return values


def narrowed(values: Values, dtype: str) -> NDArray[Any]:
    if dtype == "float32":
        return values
    stored = np.empty(values.shape, numpy_dtype(dtype))
    narrow = to_bf16 if dtype == "bfloat16" else to_fp16
    narrow(values.reshape(-1).view(u32), stored.reshape(-1).view(np.uint16))
    return stored


def fit_in(values: Values, dtype: str) -> bool:
    return dtype == "float32" or bool(np.abs(values).max(initial=0) <= LARGEST[dtype])


@kernel
def round_randomly(rows: Values, ids: Ids, step: int, bf16: bool) -> None:
    """To one of the two nearest 16-bit values, so that updates below their gap count on average."""
    words, dropped = rows.view(np.uint32), 0xFFFF if bf16 else 0x1FFF
    for i in range(ids.size):
        seed = scramble(u64(step), key(ids[i]))
        for column in range(rows.shape[1]):
            noise, word = np.int64(scramble(u64(column), seed) >> u64(48)), words[i, column]
            if bf16 or word & 0x7FFFFFFF >= _LEAST_NORMAL:
                words[i, column] = word + (noise & dropped) & ~dropped
            else:
                rows[i, column] = np.floor(rows[i, column] * 2.0**24 + noise * 2.0**-16) * 2.0**-24
