"""What CSV and Parquet share: copies made of Arrow batches, and one set of columns for all files."""

import base64
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.data.formats import cells
from shoal.data.formats.scan import Format, Span
from shoal.errors import ShoalError

Numbers = NDArray[np.int64]
Run = tuple[str, bytes | pa.Table, Numbers]

# Larger than other spans, since each has a header for every column.
_SPAN_BYTES, _SPAN_BYTES_A_COLUMN = 128 << 10, 2 << 10


class Column(NamedTuple):
    """Of one file."""

    name: str
    type: pa.DataType  # that holds all of its values
    named: bool = True  # or else it has only a position
    style: str | None = None  # for a column of text: how `cells.convert` reads it


def layout_text(stored: pa.Schema, columns: Sequence[Column] = ()) -> str:
    """`stored` is the schema of a file's copy. Give `columns` if they have other types than that."""
    columns = columns or [Column(field.name, field.type) for field in stored]
    types = pa.schema((column.name, column.type) for column in columns)
    schemas = [base64.b64encode(s.remove_metadata().serialize()).decode() for s in (stored, types)]
    return json.dumps([*schemas, [(column.named, column.style) for column in columns]])


def spans_of(batch: pa.RecordBatch) -> Iterator[Span]:
    wanted = max(_SPAN_BYTES, _SPAN_BYTES_A_COLUMN * batch.num_columns)
    step = -(-batch.num_rows // max(1, batch.nbytes // wanted))
    for start in range(0, batch.num_rows, step or 1):
        part = batch.slice(start, step)
        yield Span(part.serialize().to_pybytes(), part.num_rows)


def key(name: str) -> str:
    return name.strip().casefold()


def finder(names: Sequence[str]) -> Callable[[str], int | None]:
    """A column's position, by its exact name or, failing that, regardless of case."""
    exact, alike = {name: at for at, name in enumerate(names)}, dict[str, int | None]()
    for at, name in enumerate(names):
        alike[key(name)] = None if key(name) in alike else at
    return lambda name: exact[name] if name in exact else alike.get(key(name))


class ColumnFormat(Format):
    """Its `scan` copies the file as `spans_of` Arrow batches, and notes their `layout_text`."""

    def __init__(self, columns: object, column_types: object) -> None:
        self.wanted = None if columns is None else name_list("columns", columns)
        if not isinstance(column_types, Mapping | None):
            raise ShoalError(f"column_types must map names to types, unlike {column_types!r}.")
        self.types = {name: _type(name, alias) for name, alias in (column_types or {}).items()}

    def declared(self, names: Sequence[str]) -> dict[int, pa.DataType]:
        find = finder(names)
        found = ((find(name), kind) for name, kind in self.types.items())
        return {at: kind for at, kind in found if at is not None}

    def chosen(self, names: Sequence[str]) -> list[int]:
        """The positions of the columns to read. `Columns` names those that are missing."""
        # pandas adds this one to some files and not to others.
        found = map(finder(names), self.wanted or [n for n in names if n != "__index_level_0__"])
        return sorted({at for at in found if at is not None}) or [0]


class Layout:
    def __init__(self, text: str, path: str) -> None:
        *schemas, details = json.loads(text)
        self.path = path  # of the first file that has it
        self.stored, types = (
            pa.ipc.read_schema(pa.py_buffer(base64.b64decode(s))) for s in schemas
        )
        self.columns = [Column(f.name, f.type, *d) for f, d in zip(types, details, strict=True)]
        self.names, self.find = types.names, finder(types.names)

    def split(self, spans: bytes) -> pa.Table:
        messages = pa.ipc.MessageReader.open_stream(spans)
        return pa.Table.from_batches([pa.ipc.read_record_batch(m, self.stored) for m in messages])

    def column(self, name: str) -> Column | None:
        return None if (at := self.find(name)) is None else self.columns[at]


class Columns:
    """The dataset's columns have the names and order of its first file, and types that fit all."""

    def __init__(self, format_: ColumnFormat, paths: Mapping[str, str]) -> None:
        """`paths` has, for each `layout_text`, the first file that has it."""
        self._layouts = {text: Layout(text, path) for text, path in paths.items()}
        layouts = list(self._layouts.values())
        names = format_.wanted or _common_names(layouts)
        for name, layout in product(format_.wanted or (), layouts):
            if not layout.column(name):
                raise ShoalError(
                    f"{layout.path!r} has no column {name!r}. Check format_options['columns'], and "
                    "'header' if the file has none."
                )
        find = finder(names)
        for name in format_.types if layouts and not format_.wanted else ():
            if find(name) is None:
                raise ShoalError(f"column_types has {name!r}, but the columns are {names}.")
        declared = format_.declared(names)
        self.schema = pa.schema(
            (name, declared.get(at) or _common_type(name, layouts)) for at, name in enumerate(names)
        )

    def as_layout(self, earlier: str = "") -> str:
        """For a stream's later files to fit. A type that the `earlier` layout has stays as it is."""
        settled = self._layouts[earlier].columns if earlier else []
        types = {field.name: field.type for field in self.schema}
        types |= {c.name: c.type for c in settled if not pa.types.is_null(c.type)}
        # Any column of a text file can be read as text.
        columns = [
            Column(n, t, style="" if pa.types.is_string(t) else None) for n, t in types.items()
        ]
        return layout_text(pa.schema([]), columns)

    def gather(self, runs: Iterable[Run], order: Numbers) -> pa.RecordBatch:
        """A run is a layout, spans or a table, and the records wanted. `order` says where each goes."""
        parts, places, done = defaultdict(list), defaultdict(list), 0
        for text, spans, wanted in runs:
            layout, first, count = self._layouts[text], wanted[0], len(wanted)
            stored = layout.split(spans) if isinstance(spans, bytes) else spans
            unbroken = wanted[-1] - first + 1 == count
            parts[layout].append(stored.slice(first, count) if unbroken else stored.take(wanted))
            places[layout].append(order[done : done + count])
            done += count
        # Files of one layout are converted together, since each cast has a price.
        records = pa.concat_tables(
            self._convert(pa.concat_tables(found).combine_chunks(), layout)
            for layout, found in parts.items()
        )
        positions = np.concatenate([place for each in places.values() for place in each])
        if (np.diff(positions) != 1).any():
            records = records.take(np.argsort(positions))
        batches = records.combine_chunks().to_batches()
        if len(batches) > 1:
            raise ShoalError("A task has over 2 GiB in one column. Leave that out with 'columns'.")
        return batches[0]

    def _convert(self, stored: pa.Table, layout: Layout) -> pa.Table:
        arrays = []
        for field in self.schema:
            at = layout.find(field.name)
            try:
                if at is None:
                    arrays.append(pa.nulls(len(stored), field.type))
                elif (style := layout.columns[at].style) is not None:
                    arrays.append(cells.convert(stored.column(at), field.type, style))
                else:
                    column = stored.column(at)
                    arrays.append(column if column.type == field.type else column.cast(field.type))
            except pa.ArrowException as error:
                raise ShoalError(
                    f"The column {field.name!r} of {layout.path!r}, or of a file like it, cannot be "
                    f"{field.type}: {error}. Set another type in format_options['column_types']."
                ) from None
        return pa.Table.from_arrays(arrays, schema=self.schema)


def name_list(option: str, value: Any) -> list[str]:
    listed = isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
    if not listed or not value or len(set(value)) < len(value):
        raise ShoalError(f"{option} must be a list of different names, unlike {value!r}.")
    return list(value)


def _type(name: str, alias: object) -> pa.DataType:
    try:
        # To pyarrow "float" has 32 bits, and that is how its own float32 is spelled.
        return pa.type_for_alias({"int": "int64", "text": "string"}.get(str(alias), str(alias)))
    except ValueError:
        raise ShoalError(
            f"column_types gives {name!r} the type {alias!r}. Use one of pyarrow's names, such as "
            "'int64', 'float32', 'string', 'bool' or 'timestamp[s]'."
        ) from None


def _common_names(layouts: Sequence[Layout]) -> list[str]:
    def counts(column: Column) -> bool:
        return column.named or not pa.types.is_null(column.type)

    names: list[str] = []
    for layout in layouts:
        # A spreadsheet leaves empty columns at the end.
        end = max((at + 1 for at, c in enumerate(layout.columns) if counts(c)), default=0)
        find = finder(names)
        names += [name for name in layout.names[:end] if find(name) is None]
    for name in names:
        lacking = [layout for layout in layouts if not layout.column(name)]
        having = [layout for layout in layouts if (c := layout.column(name)) and counts(c)]
        if lacking and having:
            raise ShoalError(
                f"{having[0].path!r} has the column {name!r}, but {lacking[0].path!r} has "
                f"{lacking[0].names}. Choose common ones with format_options['columns'], or set "
                "'header' if a file's first row was mistaken."
            )
    return names


def _common_type(name: str, layouts: Sequence[Layout]) -> pa.DataType:
    columns = {layout.path: c for layout in layouts if (c := layout.column(name))}
    if not columns:
        return pa.null()
    schemas = [pa.schema([(name, column.type)]) for column in columns.values()]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        if any(column.style is None for column in columns.values()):
            types = {str(column.type): path for path, column in columns.items()}
            raise ShoalError(
                f"The column {name!r} has types that do not fit together: {types}. Choose one in "
                "format_options['column_types']."
            ) from None
        return pa.string()
