"""From a batch of tabular records to tensors."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from shoal.data.formats.columns import finder, name_list
from shoal.errors import ShoalError
from shoal.process.logs import log


class TableDecoder:
    """A `decode` for CSV, Parquet and JSON Lines that gives (features, targets), or features alone.

    Args:
        features: Names of numeric columns. They become float32, of shape [records, columns].
        target: A list of names gives the same form. One name gives the shape [records], in int64 if
            the column holds integers and otherwise in float32.
        missing: What a missing feature counts as. By default its record is bad.
    """

    def __init__(
        self,
        features: Sequence[str],
        target: str | Sequence[str] | None = None,
        *,
        missing: float | None = None,
    ) -> None:
        self._features, self._missing = name_list("features", features), missing
        listed = not (target is None or isinstance(target, str))
        self._target = name_list("target", target) if listed else target

    def __call__(self, rows: Any) -> Any:
        features, target = _matrix(rows, self._features, self._missing), self._target
        if target is None:
            return features
        if not isinstance(target, str):
            return features, _matrix(rows, target, None)
        values = _column(rows, target, None)
        return features, torch.from_numpy(
            values.astype("f4" if values.dtype.kind in "fb" else "i8")
        )


def _matrix(rows: Any, names: Sequence[str], missing: float | None) -> torch.Tensor:
    columns = [_column(rows, name, missing) for name in names]
    return torch.from_numpy(np.stack(columns, 1, dtype=np.float32, casting="unsafe"))


def _position(schema: pa.Schema, name: str) -> int | None:
    at: int = schema.get_field_index(name)
    return at if at >= 0 else finder(schema.names)(name)


def column_of(rows: Any, name: str, convert: Callable[[Any], Any] | None = None) -> pa.Array:
    """`convert` is applied to each value of JSON Lines."""
    if not isinstance(rows, pa.RecordBatch):
        if not all(isinstance(row, dict) for row in rows):
            raise ShoalError("A decoder of columns needs CSV, Parquet or JSON Lines. Check format.")
        if not any(name in row for row in rows):
            _warn_of_absence(name)
        values = [row.get(name) for row in rows]
        return pa.array(list(map(convert, values)) if convert else values)
    if (at := _position(rows.schema, name)) is None:
        raise ShoalError(f"The dataset has no column {name!r}. Choose from {rows.schema.names}.")
    return rows.column(at)


@cache
def _warn_of_absence(name: str) -> None:
    log.warning("no record of a batch has the key %r; unless it is rare, check its spelling", name)


def _column(rows: Any, name: str, missing: float | None) -> NDArray[Any]:
    column = column_of(rows, name)
    kind = column.type
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        column = column.cast(pa.float64())
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise ValueError(
            f"the column {name!r} holds {kind}, not numbers. To find the cells that are not, declare "
            "it in format_options['column_types']"
        )
    if column.null_count:
        if missing is None:
            raise ValueError(f"a value of {name!r} is missing. For features, set missing=")
        column = column.cast(pa.float64(), safe=False).fill_null(float(missing))
    values: NDArray[Any] = column.to_numpy(zero_copy_only=False)
    return values
