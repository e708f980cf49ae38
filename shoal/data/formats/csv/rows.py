"""Cuts the body of a CSV file into cells.

Python's reader is strict and knows its line. pyarrow's is many times faster but forgives a broken quote,
so it gets only blocks without quotes, and only if every line then turns out to be a whole row.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv

from shoal.data.formats.csv.options import CsvOptions
from shoal.data.formats.scan import READ_BYTES, Scan
from shoal.data.formats.text import SET_ENCODING, is_utf8

_BLANK = re.compile(rb"(^|[\r\n])[ \t]+([\r\n]|$)")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


class Rows(NamedTuple):
    columns: list[pa.Array]  # of text, as it is in the file
    lines: Sequence[int]  # where each row starts
    bad: dict[int, str]  # by position; their cells are null


def split_lines(block: bytes) -> list[str]:
    return io.StringIO(block.decode(errors="surrogateescape"), newline="").readlines()


def csv_reader(lines: Iterable[str], delimiter: str, quoting: bool | str, *, strict: bool) -> Any:
    return csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=delimiter != " ",
        escapechar="\\" if quoting == "backslash" else None,
        strict=strict,
    )


class RowReader:
    def __init__(self, file: Scan, options: CsvOptions, delimiter: str, width: int) -> None:
        self._file, self._delimiter, self._quoting = file, delimiter, options.quoting
        self._width, self._longest = width, options.max_record_bytes
        self._pending: deque[str] = deque()
        self._taken: list[str] = []  # the lines of the row in hand
        self._size = 0
        self._padded = re.compile(rf'"[ ]+(?={re.escape(delimiter)}|\r|\n|$)')

    def read(self, blocks: Iterator[bytes], line: int) -> Iterator[Rows]:
        """`line` is the number of the first."""
        self._blocks, self._line = blocks, line
        reader = csv_reader(self._lines(), self._delimiter, self._quoting, strict=True)
        for block in blocks:
            if quick := self._read_quickly(block):
                yield quick
                continue
            self._pending.extend(split_lines(block))
            while self._pending:
                yield self._read_exactly(reader)

    def _read_quickly(self, block: bytes) -> Rows | None:
        escaped = self._quoting == "backslash" and b"\\" in block
        quoted = escaped or (self._quoting and b'"' in block)
        if quoted or not is_utf8(block) or (self._width == 1 and _BLANK.search(block)):
            return None
        names, count = list(map(str, range(self._width))), _count_lines(block)
        with suppress(pa.ArrowInvalid):
            parsed = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(block) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(delimiter=self._delimiter, quote_char=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
            if len(parsed) == count:
                lines = range(self._line, self._line + count)
                self._line += count
                return Rows([column.combine_chunks() for column in parsed.columns], lines, {})
        return None

    def _read_exactly(self, reader: Iterator[list[str]]) -> Rows:
        rows: list[Sequence[str | None]] = []
        lines, bad, size, width = [], {}, 0, self._width
        while self._pending and size < READ_BYTES:
            self._taken, self._size = [], 0
            row, trouble = self._next_row(reader)
            line, self._line, size = self._line, self._line + len(self._taken), size + self._size
            if width == 1 and not "".join(self._taken).strip():
                continue
            if not trouble and len(row) != width:
                if not "".join(row).strip():
                    continue
                if len(row) < width or "".join(row[width:]).strip():
                    trouble = f"it has {len(row)} cells where {width} are expected"
            if not trouble and not all(map(str.isascii, self._taken)):
                trouble = f"it is not UTF-8. {SET_ENCODING}" * bool(_NOT_UTF8.search("".join(row)))
            if trouble:
                bad[len(rows)], size = trouble, size + width
            rows.append([None] * width if trouble else row[:width])
            lines.append(line)
        columns = zip(*rows, strict=True) if rows else [()] * width
        return Rows([pa.array(column, pa.string()) for column in columns], lines, bad)

    def _next_row(self, reader: Iterator[list[str]]) -> tuple[list[str], str]:
        with suppress(csv.Error):
            return next(reader), ""
        # Perhaps there are only spaces after a closing quote.
        tidied = (self._padded.sub('"', line) for line in chain(list(self._taken), self._lines()))
        with suppress(csv.Error):
            return next(csv_reader(tidied, self._delimiter, self._quoting, strict=True)), ""
        remedy = "Mend it, or set format_options['quoting'] to False or 'backslash'."
        if len(self._taken) > 1:  # so there is no telling where the next row starts
            raise self._file.refusal(f"has a quote in line {self._line} that is not closed", remedy)
        return [], f"a quote is not closed, or text follows it. {remedy}"

    def _lines(self) -> Iterator[str]:
        while True:
            if not self._pending:
                self._pending.extend(split_lines(next(self._blocks, b"")))
                if not self._pending:
                    return
            self._taken.append(line := self._pending.popleft())
            self._size += len(line)
            if self._size > self._longest + 2:
                what = f"from line {self._line} on an open quote or a row"
                raise self._file.too_large(what, "max_record_bytes", self._longest)
            yield line


def _count_lines(block: bytes) -> int:
    """As `len(block.splitlines())`, without the cost of making each line."""
    ends = block.count(b"\n") + (block.count(b"\r") - block.count(b"\r\n") if b"\r" in block else 0)
    return ends + (not block.endswith((b"\n", b"\r")))
