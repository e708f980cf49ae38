"""Works out from the start of a CSV file its delimiter, titles and header, or says that it cannot."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from shoal.data.formats.cells import MISSING
from shoal.data.formats.columns import key
from shoal.data.formats.csv.options import CsvOptions
from shoal.data.formats.csv.rows import csv_reader, split_lines
from shoal.data.formats.scan import Scan
from shoal.data.formats.text import SET_ENCODING, is_utf8

SAMPLE_LINES = 100
_DELIMITERS = "\t;,|"
_MOST_TITLES = 20
_TYPED_ROWS = 30
_DIGITS = re.compile(
    r"[-+$\u20ac\u00a3]?[.,]?\d[\d.,:/ '\u00a0\u202f-]*([eE][+-]?\d+|%|T[\d:.+Z-]+)?|true|false",
    re.I,
)


class Row(NamedTuple):
    start: int  # lines before it
    end: int
    cells: list[str]

    @property
    def used(self) -> int:
        """Its cells, without the empty ones at the end."""
        return next((at for at in range(len(self.cells), 0, -1) if self.cells[at - 1]), 0)


class Heading(NamedTuple):
    lines: int  # before the first record
    header: list[str] | None
    width: int  # every record has this many cells, and perhaps more that are empty
    evident: bool = False  # the header could not be a record


def sample(file: Scan, blocks: Iterator[bytes], options: CsvOptions) -> tuple[list[str], int, str]:
    """The lines of the first blocks, how many were skipped before them, and the delimiter."""
    lines: list[str] = []
    skipped, delimiter = 0, options.delimiter
    while len(lines) < SAMPLE_LINES and (block := next(blocks, None)):
        lines += split_lines(block)
        if not skipped and (said := re.fullmatch(r'"?sep=([\t -!#-~])"?[\r\n]*', lines[0])):
            delimiter, skipped = delimiter or said[1], 1  # Excel's hint
            del lines[0]
        count = max(0, min(len(lines), (options.skip_rows or 0) - skipped))
        while count < len(lines) and not lines[count].strip(' \t\r\n,;|"'):
            count += 1
        lines, skipped = lines[count:], skipped + count
        if sum(map(len, lines)) > 8 << 20:
            break
    return lines, skipped, delimiter or _find_delimiter(file, lines[:SAMPLE_LINES], options.quoting)


def read_rows(lines: Sequence[str], delimiter: str, quoting: bool | str) -> list[Row]:
    """Those that are not empty. This forgives what the real pass will name."""
    rows, start = [], 0
    reader = csv_reader(lines, delimiter, quoting, strict=False)
    with suppress(csv.Error):
        for found in reader:
            if (row := Row(start, reader.line_num, [cell.strip() for cell in found])).used:
                rows.append(row)
            start = reader.line_num
    return rows


def _find_delimiter(file: Scan, lines: Sequence[str], quoting: bool | str) -> str:
    """The one that cuts the most rows into the same number of cells."""
    scores, text = {}, "".join(lines)
    usual = "\t" if re.search(r"\.tsv(\.\w+)?$", file.path.lower()) else ","
    for delimiter in filter(text.__contains__, _DELIMITERS):
        widths = [len(row.cells) for row in read_rows(lines, delimiter, quoting)]
        several = [width for width in widths if width > 1]
        titles = next((at for at, width in enumerate(widths) if width > 1), 0)
        # Or else it is only a sign in the text of a single column.
        if titles and (len(several) < 2 or (usual == "\t" and delimiter == ",")):
            continue
        if 2 * len(several) > len(widths) - min(titles, _MOST_TITLES):
            scores[delimiter] = Counter(several).most_common(1)[0][1]
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) < 2 or "\t" in best:
        return best[0] if best else usual
    if len(best) == 2 and "," in best and not re.search(r"(?<!\d),|,(?!\d)", text):
        return next(delimiter for delimiter in best if delimiter != ",")  # they are decimal commas
    raise file.refusal(f"could be cut at any of {best}", "Set format_options['delimiter'].")


def find_heading(file: Scan, rows: list[Row], options: CsvOptions) -> Heading:
    header, names = options.header, options.column_names
    titles = options.skip_rows is None and header is not False  # whether to look for any
    width = _usual_width(rows)
    used = min(width, max(row.used for row in rows[len(rows) // 2 :]))
    skipped = 0
    if titles and used > 1:
        while skipped < min(_MOST_TITLES, len(rows) - 1) and _is_title(rows[skipped], used):
            skipped += 1
    above, (first, *body) = rows[:skipped], rows[skipped:]
    # Files that were joined have their header again.
    others = [row for row in body if row.cells[1:] != first.cells[1:] or len(row.cells) < 2]
    evident = _has_header(first, others, names)
    if titles:
        _check_one_header(file, first, body)
    if above and not evident:
        set_off = first.start > above[-1].end or above[-1].cells[0].startswith("#")
        if not (evident is None and set_off and all(row.used == 1 for row in above)):
            raise file.refusal(
                f"begins with a row of {above[0].used} cells, which may be a title, a header or a "
                f"record, above rows of {used}",
                "Set format_options['skip_rows'] and 'header', or 'delimiter'.",
            )
    if header is None:
        header = evident if evident is not None else not names and _assume_header(file, first, body)
    if not header:
        return Heading(first.start, None, len(names) if names else width)
    filled = max((row.used for row in body if len(row.cells) == width), default=0)
    # Columns at the end may have no name, but a row that is longer than the header is ragged.
    width = max(first.used, min(filled, len(first.cells)))
    return Heading(first.end, first.cells, width, bool(evident))


def name_columns(file: Scan, heading: Heading, options: CsvOptions) -> dict[str, bool]:
    """For each column's name, whether the header or `column_names` gave it."""
    given = (heading.header or [""] * heading.width)[: heading.width]
    if not is_utf8("".join(given).encode(errors="surrogateescape")):
        raise file.refusal("has a header that is not UTF-8", SET_ENCODING)
    if column_names := options.column_names:
        if len(column_names) != heading.width:
            what = f"has {heading.width} columns, but column_names has {len(column_names)}"
            raise file.refusal(what, "Name each, and choose among them with 'columns'.")
        # A header that has those very names keeps its order.
        by_key = {name.casefold(): name for name in column_names}
        same = sorted(name.casefold() for name in given) == sorted(by_key)
        given = [by_key[name.casefold()] for name in given] if same else [*column_names]
    taken = set(given)
    names = [name or f"f{at}" + "_" * (f"f{at}" in taken) for at, name in enumerate(given)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise file.refusal(f"has two columns {twice!r}", "Set format_options['column_names'].")
    return dict(zip(names, map(bool, given), strict=True))


def _usual_width(rows: Sequence[Row]) -> int:
    """Titles do not count, unless there is nothing else."""
    widths = [len(row.cells) for row in rows]
    return Counter([width for width in widths if width > 1] or widths).most_common(1)[0][0]


def _is_title(row: Row, used: int) -> bool:
    if _is_digits(row.cells[0]) and len(row.cells) > 1:
        return False
    return len(row.cells) < used or sum(map(bool, row.cells)) == row.used == 1


def _is_digits(cell: str) -> bool:
    return bool(_DIGITS.fullmatch(cell))


def _is_text(cell: str) -> bool:
    word_for_number = cell.lower().lstrip("+-") in ("inf", "infinity", "nan")
    return not (cell in MISSING or _is_digits(cell) or word_for_number)


def _column(rows: Sequence[Row], at: int) -> list[str]:
    return [row.cells[at] for row in rows[:_TYPED_ROWS] if at < len(row.cells)]


def _numeric_columns(rows: Sequence[Row], width: int) -> list[int]:
    """Those that mostly hold digits."""
    columns = (_column(rows, at) for at in range(width))
    counts = ((sum(map(_is_digits, column)), sum(map(_is_text, column))) for column in columns)
    return [at for at, (digits, text) in enumerate(counts) if digits > 9 * text]


def _has_header(first: Row, body: Sequence[Row], names: Sequence[str] | None) -> bool | None:
    """None if the types do not tell."""
    if names and sorted(map(key, first.cells[: first.used])) == sorted(map(key, names)):
        return True
    if body and not first.cells[0] and all(r.cells[0] == str(n) for n, r in enumerate(body)):
        return True  # as pandas writes its index
    numeric = _numeric_columns(body or [first], len(first.cells))
    text = sum(_is_text(first.cells[at]) for at in numeric)
    digits = [at for at in numeric if _is_digits(first.cells[at])]
    if text > len(digits):
        return True
    return False if digits and not text and not _may_be_names(first, body, digits) else None


def _may_be_names(first: Row, body: Sequence[Row], places: Sequence[int]) -> bool:
    """Whether some digits are unlike all those below them, as dates, years and column numbers are."""
    tops = [first.cells[at] for at in places]
    unlike = all(_shape(first.cells[at]) not in map(_shape, _column(body, at)) for at in places)
    # A decimal or a truth value is no name.
    if body and unlike and not any(re.fullmatch("[.,]|(?i:tru|fals)", _shape(top)) for top in tops):
        return True
    return len(tops) > 2 and tops == list(map(str, range(len(tops))))


def _shape(cell: str) -> str:
    return "year" if re.fullmatch(r"(19|20)\d\d", cell) else re.sub(r"^[-+]|\d|[eE].*", "", cell)


def _assume_header(file: Scan, first: Row, body: Sequence[Row]) -> bool:
    """Most files have one, so a row of different words that never come again is taken for it."""
    words = first.cells[bool(not first.cells[0]) : first.used]  # pandas leaves its index unnamed
    again = any(a and a == b for row in body for a, b in zip(first.cells, row.cells, strict=False))
    if again or len(set(words)) < len(words) or not all(map(_is_text, words)):
        raise file.refusal(
            f"begins with {first.cells[:5]}, which may be a header or a record",
            "Set format_options['header'] to True or False.",
        )
    return True


def _check_one_header(file: Scan, first: Row, body: Sequence[Row]) -> None:
    numeric = _numeric_columns(body[len(body) // 2 :], len(body[-1].cells)) if len(body) > 2 else []
    for row in body[: min(_MOST_TITLES, len(body) // 2)] if numeric else ():
        tops = [row.cells[at] for at in numeric if at < len(row.cells)]
        if any(map(_is_digits, tops)):
            return
        header = len(tops) == len(numeric) > 1 and all(map(_is_text, tops))
        units = any(map(_is_text, tops)) and sum(map(bool, row.cells)) == sum(map(bool, tops))
        if (header or units) and row.cells != first.cells:
            raise file.refusal(
                f"has text above its numbers in both line {first.start + 1} and line {row.start + 1}",
                "Set format_options['skip_rows'] to the lines above the header, even if that is 0. To "
                "leave out a row of units, skip the header too, and give 'column_names'.",
            )
