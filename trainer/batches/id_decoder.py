"""From a batch of tabular records to the input of an EmbeddingCollection."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from shoal.data.formats.columns import name_list
from shoal.errors import ShoalError
from shoal.trainer.batches.table_decoder import column_of
from shoal.trainer.embedding.hashing import hash_ids

_TEXTS = (pa.string(), pa.large_string(), pa.string_view())
_INTEGER = r"^(0|-?[1-9][0-9]{0,19})$"
_AROUND_ITEMS = " []'\""  # as pandas writes a list


class IdDecoder:
    """A `decode` for CSV, Parquet and JSON Lines that gives a dict of ids, by column.

    A whole number is its own id, even where a file has it as text. Other text goes through
    `hash_ids`, and a missing value has the id of "".

    Args:
        columns: Names of columns with one value in each record. Each gives ids of shape [records].
        bags: Names of columns with a list in each record. Each gives (ids, offsets). A missing list
            is an empty bag, and a single number is a bag of one.
        separator: What lies between the items of a list that is written as text.
    """

    def __init__(
        self, columns: Sequence[str] = (), bags: Sequence[str] = (), *, separator: str | None = None
    ) -> None:
        self._columns = name_list("columns", columns) if columns or not bags else []
        self._bags, self._separator = name_list("bags", bags) if bags else [], separator
        name_list("columns and bags together", self._columns + self._bags)

    def __call__(self, rows: Any) -> dict[str, Any]:
        ids: dict[str, Any] = {n: _ids(column_of(rows, n, _as_text), n) for n in self._columns}
        return ids | {n: self._split(column_of(rows, n, _as_bag), n) for n in self._bags}

    def _split(self, column: pa.Array, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        column = _plain(column)
        if column.type == pa.large_string():
            if not self._separator:
                raise ShoalError(
                    f"The column {name!r} holds text, not lists. Tell IdDecoder what lies between its "
                    "items, as in separator='|', or name it in columns=."
                )
            lists = pc.split_pattern(column, self._separator)
            items = pc.utf8_trim(lists.flatten(), _AROUND_ITEMS)
            filled = pc.not_equal(items, "")
            values, records = items.filter(filled), pc.list_parent_indices(lists).filter(filled)
        elif isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            values, lengths = column.flatten(), pc.list_value_length(column).fill_null(0)
            records = np.arange(len(column)).repeat(lengths.to_numpy())
        else:
            values, records = column.drop_null(), pc.indices_nonzero(column.is_valid())
        offsets = np.searchsorted(np.asarray(records, np.int64), np.arange(len(column)))
        return _ids(values, name), torch.from_numpy(offsets)


def _as_text(value: Any) -> Any:
    """JSON's numbers may be of any size, and stand beside text."""
    whole = isinstance(value, int) or (
        isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    )
    return str(int(value)) if whole else value


def _as_bag(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_text, value))
    return value if value is None or isinstance(value, str) else [_as_text(value)]


def _plain(column: pa.Array) -> pa.Array:
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    return column.cast(pa.large_string()) if column.type in _TEXTS else column


def _ids(column: pa.Array, name: str) -> torch.Tensor:
    kind = (column := _plain(column)).type
    if pa.types.is_floating(kind):  # pandas writes a column of integers with gaps so
        values = column.to_numpy(zero_copy_only=False)
        exact = np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)
        if (np.isnan(values) | (exact & (values == values.round()))).all():
            return _ids(pa.array(values, pa.int64(), from_pandas=True), name)
    elif pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        numbers = column.cast(pa.int64(), safe=False)  # a uint64 keeps its bits
        return torch.from_numpy(np.array(numbers.fill_null(int(hash_ids("")))))
    elif kind == pa.large_string():
        ids, whole = hash_ids(column), pc.match_substring_regex(column, _INTEGER).fill_null(False)
        if len(numbers := column.filter(whole).cast(pa.decimal128(20))):
            low_words = np.frombuffer(numbers.buffers()[1], np.int64, 2 * len(numbers))[::2]
            ids.numpy()[whole.to_numpy(zero_copy_only=False)] = low_words
        return ids
    elif kind in (pa.null(), pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind):
        return hash_ids(column)
    raise ValueError(
        f"the column {name!r} holds {kind}, not text or exact whole numbers. Name a column of lists in "
        "bags=, and save large ids as integers or text"
    )
