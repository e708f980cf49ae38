"""The way in to the guessing: `guess`, and what it returns."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shoal.data.formats.columns import Column
from shoal.data.formats.csv.guessing import head
from shoal.data.formats.csv.guessing.evidence import Evidence, conclude_columns
from shoal.data.formats.csv.options import CsvOptions
from shoal.data.formats.csv.rows import RowReader, Rows, split_lines
from shoal.data.formats.scan import Scan

_TOTAL = re.compile(r"(grand )?totals?:?", re.I)


class Guess(NamedTuple):
    records: Iterator[Rows]  # the rows below the header, read as they are asked for
    evidence: dict[int, Evidence]  # by position, for the chosen columns: show it all their cells
    conclude: Callable[[], list[Column]]  # their types, once it has seen them


def guess(file: Scan, options: CsvOptions) -> Guess | None:
    """None for a file without rows. Where the file does not tell, the error names the option to set."""
    blocks = options.text.blocks(file)
    lines, skipped, delimiter = head.sample(file, blocks, options)
    if not (rows := head.read_rows(lines[: head.SAMPLE_LINES], delimiter, options.quoting)):
        if any(head.read_rows(split_lines(block), delimiter, False) for block in blocks):
            raise file.refusal("begins with many empty rows", "Set format_options['skip_rows'].")
        return None
    if (width := max(len(row.cells) for row in rows)) > options.max_columns:
        remedy = "If that is right, raise format_options['max_columns']."
        raise file.refusal(f"has a row of {width} cells, over {options.max_columns}", remedy)
    heading = head.find_heading(file, rows, options)
    named = head.name_columns(file, heading, options)
    file.notes.facts |= {"delimiter": delimiter, "header": heading.header is not None}

    names = list(named)
    chosen = options.chosen(names)
    declared = options.declared([names[at] for at in chosen])
    evidence = {
        at: Evidence(names[at], named[names[at]], declared.get(n)) for n, at in enumerate(chosen)
    }

    rest = "".join(lines[heading.lines :]).encode(errors="surrogateescape")
    reader = RowReader(file, options, delimiter, len(names))
    body = reader.read(chain(filter(None, [rest]), blocks), 1 + skipped + heading.lines)
    tidied = (_tidied(part, heading.header if heading.evident else None) for part in body)
    conclude = partial(conclude_columns, file, evidence.values(), delimiter, options.decimal)
    return Guess(_without_total(tidied), evidence, conclude)


def _tidied(rows: Rows, header: list[str] | None) -> Rows:
    """Without spaces around cells, empty rows, or the header again, as in files that were joined."""
    columns = [pc.utf8_trim_whitespace(column) for column in rows.columns]
    # In a single column, "" is a missing value.
    unwanted = _rows_equal(columns, [""] * len(columns)) if len(columns) > 1 else set()
    unwanted |= _rows_equal(columns, header) if header else set()
    if not unwanted:
        return rows._replace(columns=columns)
    kept = [at for at in range(len(rows.lines)) if at not in unwanted]
    bad = {new: rows.bad[at] for new, at in enumerate(kept) if at in rows.bad}
    positions = pa.array(kept, pa.int64())
    return Rows([c.take(positions) for c in columns], [rows.lines[at] for at in kept], bad)


def _without_total(parts: Iterator[Rows]) -> Iterator[Rows]:
    """A spreadsheet's last row may sum up the others. It is marked as bad."""
    for rows, following in pairwise(chain((p for p in parts if p.lines), [None])):
        assert rows
        columns, last = rows.columns, len(rows.lines) - 1
        if not following and last and _TOTAL.fullmatch(columns[0][last].as_py() or ""):
            above = columns[0][last - 1].as_py() or ""
            if above.isdecimal() or any(column[last].as_py() == "" for column in columns):
                rows.bad[last] = "it looks like the total of the rows above"
                columns = [pa.concat_arrays([c[:last], pa.nulls(1, pa.string())]) for c in columns]
        yield rows._replace(columns=columns)


def _rows_equal(columns: Sequence[pa.Array], row: Sequence[str]) -> set[int]:
    same = None
    for at, (column, cell) in enumerate(zip(columns, row, strict=False)):
        here = pc.equal(column if at or not cell else pc.utf8_ltrim(column, "\ufeff"), cell)
        same = here if same is None else pc.and_(same, here)
        if not same.true_count:
            return set()
    return set(pc.indices_nonzero(same).to_pylist())
