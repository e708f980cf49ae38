"""Works out from all the cells of a CSV file each column's type and decimal mark."""

import re
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from shoal.data.formats.cells import NUMBER, casts, without_missing
from shoal.data.formats.columns import Column
from shoal.data.formats.scan import Scan

_INTEGER = r"^[+-]?(0|[1-9]\d*)$"
_BOOLEAN = r"^(?i:true|false)$"
_FEW = 500


class Evidence:
    """What all the cells of a column so far could be."""

    def __init__(self, name: str, named: bool, declared: pa.DataType | None) -> None:
        self.name, self.named, self.declared = name, named, declared
        self._seen = False  # any cell that is not missing
        self._boolean = declared is None
        self.marks = {".", ","} if declared is None or pa.types.is_floating(declared) else set()
        self.signs: set[str] = set()  # those of ".,e" that its numbers have
        self.example = ""  # of a cell with a mark
        self._plain = True  # pyarrow can cast each cell as it is

    def see(self, column: pa.Array) -> None:
        if not (self._boolean or self.marks):
            return
        cells = column.drop_null()
        values = without_missing(cells, numbers=True).drop_null()
        self._plain &= len(values) == len(cells)
        if not len(values):
            return
        self._seen = True
        self._boolean = self._boolean and _all(values, _BOOLEAN)
        if self.declared is None and self.marks and _all(values, _INTEGER):
            if not casts(values, pa.int64()):
                self._plain = False
                if not casts(pc.utf8_ltrim(values, "+"), pa.int64()):
                    self.marks = set()  # ids, which a float would round
            return
        self.marks = {m for m in self.marks if _all(values, NUMBER[m, self.declared is not None])}
        if self.marks:
            self._plain = self._plain and casts(values, pa.float64())
            text = values.buffers()[2].to_pybytes()  # it may have missing cells too
            for sign, letters in {".": ".", ",": ",", "e": "eEiI"}.items():
                if sign in self.signs or not any(letter.encode() in text for letter in letters):
                    continue
                if len(found := values.filter(pc.match_substring_regex(values, f"[{letters}]"))):
                    self.signs.add(sign)
                    self.example = self.example or found[0].as_py()

    def conclude(self, mark: str | None) -> tuple[pa.DataType, str]:
        """Its type and its style, given its decimal mark. None means that it holds no numbers."""
        style = "" if self._plain and mark != "," else mark or "."
        if self.declared is not None:
            return self.declared, mark or ""
        if not self._seen:
            return pa.null(), style
        if self._boolean:
            return pa.bool_(), style
        if mark is None:
            return pa.string(), ""
        return (pa.float64() if self.signs & {mark, "e"} else pa.int64()), style


def conclude_columns(
    file: Scan, evidence: Collection[Evidence], delimiter: str, decimal: str | None
) -> list[Column]:
    """Where 1,234 fits both decimal marks, the file's other columns decide."""
    shown = {m for seen in evidence if len(seen.marks) == 1 for m in seen.marks & seen.signs}
    usual, columns = "," if delimiter == ";" else ".", []
    for seen in evidence:
        possible = seen.marks & {decimal} if decimal else seen.marks
        if len(possible) == 2 and (signs := seen.signs - {"e"}):
            if usual in signs and (usual in shown or not shown):
                possible = {usual}
            elif len(shown) == 1 and (signs & shown or usual in shown):
                possible = shown
            else:
                (sign,) = signs  # a column that has both is settled above
                raise file.refusal(
                    f"has numbers such as {seen.example!r} in the column {seen.name!r}, where {sign!r} "
                    "may mark decimals or thousands",
                    "Set format_options['decimal'] to '.' or ','.",
                )
        elif len(possible) == 1 and not decimal:
            # 1,234,567 with no decimals in sight, or 1,2 among points, may be a list of ids.
            listed = possible == {","} and "." in shown and delimiter != ";"
            possible = possible & shown if not listed else set()
        kind, style = seen.conclude(max(possible, default=None))
        columns.append(Column(seen.name, kind, seen.named, style))
    return columns


def _all(values: pa.Array, pattern: str) -> bool:
    """Most columns that do not fit show it at once, and pyarrow compiles a pattern at each call."""
    first = values if len(values) <= _FEW else values[:8]
    if not all(map(re.compile(pattern, re.ASCII).match, first.to_pylist())):
        return False
    return len(values) <= _FEW or not pc.match_substring_regex(values, pattern).false_count
