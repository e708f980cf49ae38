"""The "csv" format, with any delimiter. Its copy keeps cells as text, since a type depends on all files."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise

import pyarrow as pa
import pyarrow.compute as pc

from shoal.data.formats import cells
from shoal.data.formats.cells import Evidence
from shoal.data.formats.columns import Column, ColumnFormat, layout_text, name_list, spans_of
from shoal.data.formats.csv.guessing.header import Head, find_delimiter, find_head, read_rows
from shoal.data.formats.csv.rows import Block, Rows, split_lines
from shoal.data.formats.scan import MOST_RECORD_BYTES, Scan, Span, switch
from shoal.data.formats.text import SET_ENCODING, Text, is_utf8
from shoal.errors import ShoalError, whole_number

_SAMPLE_LINES = 100
_MOST_COLUMNS = 1 << 16
_TOTAL = re.compile(r"(grand )?totals?:?", re.I)


class Csv(ColumnFormat):
    def __init__(
        self,
        *,
        header: bool | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        quoting: bool | str = True,
        skip_rows: int | None = None,
        column_names: Sequence[str] | None = None,
        column_types: Mapping[str, str] | None = None,
        columns: Sequence[str] | None = None,
        max_record_bytes: int = MOST_RECORD_BYTES,
        max_columns: int = _MOST_COLUMNS,
    ) -> None:
        super().__init__(columns, column_types)
        if delimiter is not None and not re.fullmatch(r"[\x01-\t -!#-~]", str(delimiter)):
            raise ShoalError(f"delimiter must be one ASCII character, not {delimiter!r}.")
        if decimal not in (None, ".", ","):
            raise ShoalError(f"decimal must be '.' or ',', not {decimal!r}.")
        self._header = None if header is None else switch("header", header)
        self._skip = None if skip_rows is None else whole_number("skip_rows", skip_rows, 0)
        self._names = None if column_names is None else name_list("column_names", column_names)
        self._delimiter, self._decimal = None if delimiter is None else str(delimiter), decimal
        self._quoting, self._widest = (
            quoting if quoting == "backslash" else switch("quoting", quoting),
            whole_number("max_columns", max_columns, 1),
        )
        self._text, self._longest = Text(encoding, max_record_bytes), max_record_bytes

    def scan(self, file: Scan) -> Iterator[Span]:
        file.notes.copied = True
        csv.field_size_limit(max(csv.field_size_limit(), self._longest))
        blocks = self._text.blocks(file)
        lines, skipped, delimiter = self._sample(file, blocks)
        rows = read_rows(lines[:_SAMPLE_LINES], delimiter, self._quoting)
        if not rows:
            if any(read_rows(split_lines(block), delimiter, False) for block in blocks):
                raise file.refusal(
                    "begins with many empty rows", "Set format_options['skip_rows']."
                )
            return
        if (width := max(len(row.cells) for row in rows)) > self._widest:
            remedy = "If that is right, raise format_options['max_columns']."
            raise file.refusal(f"has a row of {width} cells, over {self._widest}", remedy)
        head = find_head(file, rows, self._header, self._names, titles=self._skip is None)
        names, named = self._names_of(file, head)
        file.notes.facts |= {"delimiter": delimiter, "header": head.header is not None}
        chosen = self.chosen(names)
        schema = pa.schema((names[at], pa.string()) for at in chosen)
        declared = self.declared(schema.names)
        evidence = [Evidence(declared.get(at)) for at in range(len(chosen))]
        rest = "".join(lines[head.lines :]).encode(errors="surrogateescape")
        reader, done = Rows(file, delimiter, self._quoting, len(names), self._longest), 0
        body = reader.read(chain(filter(None, [rest]), blocks), 1 + skipped + head.lines)
        for columns, numbers, bad in _without_total(
            _tidied(block, head.header if head.evident else None) for block in body
        ):
            columns = [
                _checked(columns[at], names[at], declared.get(n), bad)
                for n, at in enumerate(chosen)
            ]
            for at in sorted(bad):
                file.note_bad(done + at, f"line {numbers[at]}: {bad[at]}")
            for seen, column in zip(evidence, columns, strict=True):
                seen.see(column)
            yield from spans_of(pa.RecordBatch.from_arrays(columns, schema=schema))
            done += len(numbers)
        marks = self._marks(file, schema.names, evidence, delimiter)
        concluded = (seen.conclude(mark) for seen, mark in zip(evidence, marks, strict=True))
        found = [
            Column(names[at], t, named[at], s) for at, (t, s) in zip(chosen, concluded, strict=True)
        ]
        file.notes.layout = layout_text(schema, found)

    def _sample(self, file: Scan, blocks: Iterator[bytes]) -> tuple[list[str], int, str]:
        """The first lines, how many were skipped before them, and the delimiter."""
        lines: list[str] = []
        skipped, delimiter = 0, self._delimiter
        while len(lines) < _SAMPLE_LINES and (block := next(blocks, None)):
            lines += split_lines(block)
            if not skipped and (said := re.fullmatch(r'"?sep=([\t -!#-~])"?[\r\n]*', lines[0])):
                delimiter, skipped = delimiter or said[1], 1  # Excel's hint
                del lines[0]
            count = max(0, min(len(lines), (self._skip or 0) - skipped))
            while count < len(lines) and not lines[count].strip(' \t\r\n,;|"'):
                count += 1
            lines, skipped = lines[count:], skipped + count
            if sum(map(len, lines)) > 8 << 20:
                break
        delimiter = delimiter or find_delimiter(file, lines[:_SAMPLE_LINES], self._quoting)
        return lines, skipped, delimiter

    def _names_of(self, file: Scan, head: Head) -> tuple[list[str], list[bool]]:
        given = (head.header or [""] * head.width)[: head.width]
        if not is_utf8("".join(given).encode(errors="surrogateescape")):
            raise file.refusal("has a header that is not UTF-8", SET_ENCODING)
        if self._names:
            if len(self._names) != head.width:
                what = f"has {head.width} columns, but column_names has {len(self._names)}"
                raise file.refusal(what, "Name each, and choose among them with 'columns'.")
            # A header that has those very names keeps its order.
            by_key = {name.casefold(): name for name in self._names}
            same = sorted(name.casefold() for name in given) == sorted(by_key)
            given = [by_key[name.casefold()] for name in given] if same else self._names
        taken = set(given)
        names = [name or f"f{at}" + "_" * (f"f{at}" in taken) for at, name in enumerate(given)]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise file.refusal(f"has two columns {twice!r}", "Set format_options['column_names'].")
        return names, list(map(bool, given))

    def _marks(
        self, file: Scan, names: Sequence[str], evidence: Sequence[Evidence], delimiter: str
    ) -> list[str | None]:
        """Each column's decimal mark. Where 1,234 fits both, the file's other columns decide."""
        shown = {m for seen in evidence if len(seen.marks) == 1 for m in seen.marks & seen.signs}
        marks: list[str | None] = []
        for name, seen in zip(names, evidence, strict=True):
            possible = seen.marks & {self._decimal} if self._decimal else seen.marks
            if len(possible) == 2 and (sign := next(iter(seen.signs - {"e"}), None)):
                usual = "," if delimiter == ";" else "."
                if sign == usual and (usual in shown or not shown):
                    possible = {usual}
                elif len(shown) == 1 and (sign in shown or usual in shown):
                    possible = shown
                else:
                    raise file.refusal(
                        f"has numbers such as {seen.example!r} in the column {name!r}, where {sign!r} "
                        "may mark decimals or thousands",
                        "Set format_options['decimal'] to '.' or ','.",
                    )
            elif len(possible) == 1 and not self._decimal:
                # 1,234,567 with no decimals in sight, or 1,2 among points, may be a list of ids.
                listed = possible == {","} and "." in shown and delimiter != ";"
                possible = possible & shown if not listed else set()
            marks.append(max(possible, default=None))
        return marks


def _tidied(block: Block, header: list[str] | None) -> Block:
    """Without spaces around cells, empty rows, or the header again, as in files that were joined."""
    columns = [pc.utf8_trim_whitespace(column) for column in block.columns]
    # In a single column, "" is a missing value.
    unwanted = _rows_equal(columns, [""] * len(columns)) if len(columns) > 1 else set()
    unwanted |= _rows_equal(columns, header) if header else set()
    if not unwanted:
        return block._replace(columns=columns)
    kept = [at for at in range(len(block.lines)) if at not in unwanted]
    bad = {new: block.bad[at] for new, at in enumerate(kept) if at in block.bad}
    positions = pa.array(kept, pa.int64())
    return Block([c.take(positions) for c in columns], [block.lines[at] for at in kept], bad)


def _without_total(blocks: Iterator[Block]) -> Iterator[Block]:
    """A spreadsheet's last row may sum up the others. It is marked as bad."""
    for block, following in pairwise(chain((b for b in blocks if b.lines), [None])):
        assert block
        columns, last = block.columns, len(block.lines) - 1
        if not following and last and _TOTAL.fullmatch(columns[0][last].as_py() or ""):
            above = columns[0][last - 1].as_py() or ""
            if above.isdecimal() or any(column[last].as_py() == "" for column in columns):
                block.bad[last] = "it looks like the total of the rows above"
                columns = [pa.concat_arrays([c[:last], pa.nulls(1, pa.string())]) for c in columns]
        yield block._replace(columns=columns)


def _rows_equal(columns: Sequence[pa.Array], row: Sequence[str]) -> set[int]:
    same = None
    for at, (column, cell) in enumerate(zip(columns, row, strict=False)):
        here = pc.equal(column if at or not cell else pc.utf8_ltrim(column, "\ufeff"), cell)
        same = here if same is None else pc.and_(same, here)
        if not same.true_count:
            return set()
    return set(pc.indices_nonzero(same).to_pylist())


def _checked(
    column: pa.Array, name: str, declared: pa.DataType | None, bad: dict[int, str]
) -> pa.Array:
    """With nulls for missing values. A cell that cannot have its declared type makes its row bad."""
    if declared is None:
        return cells.without_missing(column)
    if pa.types.is_string(declared):
        return column
    column = cells.without_missing_numbers(column)
    if unfit := set(cells.unfit(column, declared)):
        values = column.to_pylist()
        for at in unfit:
            bad.setdefault(at, f"{values[at][:40]!r} in the column {name!r} is no {declared}")
        column = pa.array([None if at in unfit else v for at, v in enumerate(values)], pa.string())
    return column
