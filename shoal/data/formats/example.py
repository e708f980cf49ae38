"""tf.train.Example records, from and to arrays."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from shoal.errors import ShoalError
from shoal.proto.example_pb2 import Example

_DTYPES = {"bytes_list": object, "float_list": np.float32, "int64_list": np.int64}


class ExampleDecoder:
    """A `decode` that gives a numpy array for each feature, by name.

    A feature with one value a record has the shape [records], and one with n has [records, n].

    Args:
        features: The names to read. By default, all that the batch has.
        defaults: By name, the value or values for a record that lacks the feature.
        ragged: Names whose length varies. Each gives (values, offsets), as EmbeddingBag takes them.
    """

    def __init__(
        self,
        features: Iterable[str] | None = None,
        *,
        defaults: Mapping[str, Any] | None = None,
        ragged: Iterable[str] = (),
    ) -> None:
        self._features = None if features is None else _names(features)
        self._ragged = _names(ragged)
        self._defaults = {name: _as_values(value) for name, value in (defaults or {}).items()}

    def __call__(self, records: Sequence[bytes]) -> dict[str, Any]:
        try:
            parsed = [Example.FromString(record).features.feature for record in records]
        except DecodeError:
            raise ValueError("the record is no tf.train.Example") from None
        names = self._features or [*sorted(set().union(*parsed)), *self._defaults]
        wanted = dict.fromkeys((*names, *self._ragged))
        return {name: self._column(name, [found[name] for found in parsed]) for name in wanted}

    def _column(self, name: str, features: list[Example.Feature]) -> Any:
        kinds = [feature.WhichOneof("kind") for feature in features]
        rows: list[Any] = [
            getattr(f, k).value if k else () for f, k in zip(features, kinds, strict=True)
        ]
        used = {kind for kind, row in zip(kinds, rows, strict=True) if kind and row}
        if len(used) > 1:
            raise ValueError(f"the feature {name!r} is both {' and '.join(sorted(used))}")
        default = self._defaults.get(name, [])
        kind = used.pop() if used else _kind_of(default[0]) if default else "int64_list"
        if kind == "int64_list" and any(isinstance(v, float) and v % 1 for v in default):
            raise ShoalError(
                f"The feature {name!r} holds integers, so its default cannot be {default}."
            )
        rows = [row or default for row in rows]
        lengths = list(map(len, rows))
        values = np.array(list(chain.from_iterable(rows)), _DTYPES[kind])
        if name in self._ragged:
            return values, np.cumsum([0, *lengths[:-1]])
        if not min(lengths):
            raise ValueError(
                f"a record lacks the feature {name!r}; name it in defaults= or ragged="
            )
        if len(set(lengths)) > 1:
            raise ValueError(f"the feature {name!r} varies in length; name it in ragged=")
        return values if lengths[0] == 1 else values.reshape(len(rows), -1)


def encode_example(row: Mapping[str, Any]) -> bytes:
    """Missing values are left out."""
    example = Example()
    for name, value in row.items():
        if values := _as_values(value):
            try:
                getattr(example.features.feature[name], _kind_of(values[0])).value.extend(values)
            except (TypeError, ValueError):
                raise ShoalError(
                    f"A tf.train.Example cannot hold {value!r} of the column {name!r}. Leave it out "
                    "with the option 'columns', or make it text with 'column_types'."
                ) from None
    return example.SerializeToString(deterministic=True)


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _as_values(value: Any) -> list[Any]:
    listed = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    return [
        v.encode() if isinstance(v, str) else int(v) if isinstance(v, bool) else v for v in listed
    ]


def _kind_of(value: object) -> str:
    if isinstance(value, bytes):
        return "bytes_list"
    return "float_list" if isinstance(value, float) else "int64_list"
