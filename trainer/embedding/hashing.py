"""From strings to ids. The hash must never change: users' tables are keyed by it."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from shoal.errors import ShoalError
from shoal.tensors.row_kernels import kernel, scramble, u64
from shoal.tensors.rows import Ids


def hash_ids(strings: Any) -> torch.Tensor:
    """An int64 for each string, in a tensor of the same shape.

    Args:
        strings: Strings or bytes, in lists, a numpy or pyarrow array or a pandas column. A missing
            one counts as empty.
    """
    if isinstance(strings, pa.Array | pa.ChunkedArray):
        shape: tuple[int, ...] = (len(strings),)
    else:
        cells = np.asarray(strings, dtype=object)
        shape, strings = cells.shape, cells.reshape(-1)
    try:
        if isinstance(strings, np.ndarray):
            strings = pa.array(strings, pa.large_binary(), from_pandas=True)
        array = strings.cast(pa.large_binary()).fill_null(b"")
    except (pa.ArrowException, UnicodeError) as error:
        raise ShoalError(
            f"hash_ids takes strings or bytes, in rows of one length: {error}. Integers are ids as "
            "they are, and bags go in one flat list with offsets."
        ) from None
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    ids = np.empty(len(array), np.int64)
    if len(array):
        _, offsets, data = array.buffers()
        ends = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        _hash(np.frombuffer(data or b"", np.uint8), ends, ids)
    return torch.from_numpy(ids.reshape(shape))


@kernel
def _hash(data: NDArray[np.uint8], ends: Ids, out: Ids) -> None:
    """64-bit FNV-1a, and then SplitMix64 to spread its last bytes."""
    for i in range(out.size):
        value = u64(0xCBF29CE484222325)
        for at in range(ends[i], ends[i + 1]):
            value = (value ^ u64(data[at])) * u64(0x100000001B3)
        out[i] = np.int64(scramble(value, u64(0)))
