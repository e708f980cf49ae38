"""Asks the CPU for memory that a kernel will soon need. A table's rows are seldom in any cache."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shoal.tensors.row_kernels import inline
from shoal.tensors.rows import Values

AHEAD = 12  # rows: about as many misses as a core can have in flight
_LINE_WORDS, _MOST_WORDS = 16, 64  # after that, the CPU sees the pattern by itself


def _prefetch(typing: Any, array: Any, index: Any) -> Any:
    """prefetch(array, index) never faults, whatever the index."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = context.make_array(array)(context, builder, arguments[0])
        offset = builder.mul(arguments[1], builder.extract_value(fields.strides, 0))
        address = cgutils.pointer_add(builder, fields.data, offset, cgutils.voidptr_t)
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        call = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(call, [address, int32(0), int32(3), int32(1)])  # to read, to keep, data
        return context.get_dummy_value()

    return types.none(array, types.int64), generate


prefetch: Any = intrinsic(_prefetch)


@inline
def prefetch_row(words: Values, start: int, length: int) -> None:
    for at in range(0, min(length, _MOST_WORDS), _LINE_WORDS):
        prefetch(words, start + at)
    prefetch(words, start + length - 1)
