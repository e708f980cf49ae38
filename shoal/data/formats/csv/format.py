"""The "csv" format, with any delimiter. Its copy keeps cells as text, since a type depends on all files."""

import csv
from collections.abc import Iterator

import pyarrow as pa

from shoal.data.formats import cells
from shoal.data.formats.columns import layout_text, spans_of
from shoal.data.formats.csv.guessing.guess import guess
from shoal.data.formats.csv.options import CsvOptions
from shoal.data.formats.scan import Scan, Span


class Csv(CsvOptions):
    def scan(self, file: Scan) -> Iterator[Span]:
        file.notes.copied = True
        csv.field_size_limit(max(csv.field_size_limit(), self.max_record_bytes))
        if not (guessed := guess(file, self)):
            return
        schema, done = pa.schema((e.name, pa.string()) for e in guessed.evidence.values()), 0
        for columns, lines, bad in guessed.records:
            chosen = []
            for at, evidence in guessed.evidence.items():
                chosen.append(_checked(columns[at], evidence.name, evidence.declared, bad))
                evidence.see(chosen[-1])
            for at in sorted(bad):
                file.note_bad(done + at, f"line {lines[at]}: {bad[at]}")
            yield from spans_of(pa.RecordBatch.from_arrays(chosen, schema=schema))
            done += len(lines)
        file.notes.layout = layout_text(schema, guessed.columns(file, self.decimal))


def _checked(
    column: pa.Array, name: str, declared: pa.DataType | None, bad: dict[int, str]
) -> pa.Array:
    """With nulls for missing values. A cell that cannot have its declared type makes its row bad."""
    if declared is None:
        return cells.without_missing(column, numbers=False)
    if pa.types.is_string(declared):
        return column
    column = cells.without_missing(column, numbers=True)
    if unfit := set(cells.unfit(column, declared)):
        values = column.to_pylist()
        for at in unfit:
            bad.setdefault(at, f"{values[at][:40]!r} in the column {name!r} is no {declared}")
        column = pa.array([None if at in unfit else v for at, v in enumerate(values)], pa.string())
    return column
