"""The first lines of a CSV file, and the delimiter that they show."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shoal.data.formats.csv.options import CsvOptions
from shoal.data.formats.csv.rows import csv_reader, split_lines
from shoal.data.formats.scan import Scan

SAMPLE_LINES = 100
MOST_TITLES = 20
_DELIMITERS = "\t;,|"


class Row(NamedTuple):
    start: int  # lines before it
    end: int
    cells: list[str]

    @property
    def used(self) -> int:
        """Its cells, without the empty ones at the end."""
        return next((at for at in range(len(self.cells), 0, -1) if self.cells[at - 1]), 0)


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
    try:
        for found in reader:
            if (row := Row(start, reader.line_num, [cell.strip() for cell in found])).used:
                rows.append(row)
            start = reader.line_num
    except csv.Error:
        pass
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
        if 2 * len(several) > len(widths) - min(titles, MOST_TITLES):
            scores[delimiter] = Counter(several).most_common(1)[0][1]
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) < 2 or "\t" in best:
        return best[0] if best else usual
    if len(best) == 2 and "," in best and not re.search(r"(?<!\d),|,(?!\d)", text):
        return next(delimiter for delimiter in best if delimiter != ",")  # they are decimal commas
    raise file.refusal(f"could be cut at any of {best}", "Set format_options['delimiter'].")
