"""The "csv" format, with any delimiter. Its copy keeps cells as text, since a type depends on all files."""

import csv
from collections.abc import Iterator

import pyarrow as pa

from shoal.data.formats.cells import checked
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
                chosen.append(checked(columns[at], evidence.name, evidence.declared, bad))
                evidence.see(chosen[-1])
            for at in sorted(bad):
                file.note_bad(done + at, f"line {lines[at]}: {bad[at]}")
            yield from spans_of(pa.RecordBatch.from_arrays(chosen, schema=schema))
            done += len(lines)
        file.notes.layout = layout_text(schema, guessed.conclude())
