"""From a batch of tabular records to the input of an EmbeddingCollection."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from shoal.data.formats.columns import name_list
from shoal.trainer.batches.table_decoder import column_of
from shoal.trainer.embedding.hashing import hash_ids

_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.null())


class IdDecoder:
    """A `decode` for CSV, Parquet and JSON Lines that gives a dict of ids, by column.

    Integers are ids as they are, and text goes through `hash_ids`. A missing value has the id of "".

    Args:
        columns: Names of columns with one value in each record. Each gives ids of shape [records].
        bags: Names of columns with a list in each record. Each gives (ids, offsets). A missing list
            is an empty bag, and a single value is a bag of one.
    """

    def __init__(self, columns: Sequence[str] = (), bags: Sequence[str] = ()) -> None:
        self._columns = name_list("columns", columns) if columns or not bags else []
        self._bags = name_list("bags", bags) if bags else []
        name_list("columns and bags together", self._columns + self._bags)

    def __call__(self, rows: Any) -> dict[str, Any]:
        ids: dict[str, Any] = {name: _ids(column_of(rows, name), name) for name in self._columns}
        return ids | {name: _bags(column_of(rows, name), name) for name in self._bags}


def _bags(column: pa.Array, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        values, lengths = column.flatten(), pc.list_value_length(column).fill_null(0)
    else:
        values, lengths = column.drop_null(), column.is_valid()
    sizes = lengths.cast(pa.int64()).to_numpy()
    return _ids(values, name), torch.from_numpy(sizes.cumsum() - sizes)


def _ids(column: pa.Array, name: str) -> torch.Tensor:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _ids(column.dictionary_decode(), name)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        ids = column.cast(pa.int64(), safe=False)  # a uint64 keeps its bits
        filled = ids.fill_null(int(hash_ids(""))) if ids.null_count else ids
        return torch.from_numpy(np.array(filled))
    if kind in _TEXTS or kind == pa.string_view() or pa.types.is_fixed_size_binary(kind):
        return hash_ids(column)
    raise ValueError(
        f"the column {name!r} holds {kind}, not integers or text. Name a column of lists in bags=, "
        "and declare any other's type in format_options['column_types']"
    )
