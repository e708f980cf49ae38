"""What the text in a CSV column means: missing values, numbers, truth values or just text."""

import re

import pyarrow as pa
import pyarrow.compute as pc

MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "\\N")
# These are words or signs in a column of text.
_MISSING_NUMBER = (
    "-",
    "--",
    "\u2013",
    "\u2014",
    "?",
    ".",
    "na",
    "Na",
    "NAN",
    "N.A.",
    "n.a.",
    "Null",
    "None",
    "none",
    "NONE",
    "nil",
    "#DIV/0!",
    "#VALUE!",
    "#NUM!",
    "#REF!",
)
_MISSING, _ALL_MISSING_NUMBER = pa.array(MISSING), pa.array(_MISSING_NUMBER)
_NULL = pa.scalar(None, pa.string())
_FEW = 500
_SPACES = "\u00a0\u202f'"  # which may stand between thousands too


def _number(mark: str, other: str, zeros: bool) -> str:
    whole = r"\d+" if zeros else r"0|[1-9]\d*"
    grouped = rf"[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+"
    grouped += rf"|[1-9]\d{{0,2}}( \d{{3}})+[{mark}]\d+"  # without decimals it may be a list
    digits = rf"(({whole}|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d{{1,3}})?"
    return rf"^[+-]?({digits}|(?i:inf|infinity))$"


INTEGER = r"^[+-]?(0|[1-9]\d*)$"
_BOOLEAN = r"^(?i:true|false)$"
# By decimal mark, and by whether leading zeros are allowed.
NUMBER = {(m, z): _number(m, o, z) for m, o in (".,", ",.") for z in (False, True)}


def without_missing(column: pa.Array, missing: pa.Array = _MISSING) -> pa.Array:
    absent = pc.is_in(column, missing)
    return pc.if_else(absent, _NULL, column) if absent.true_count else column


def is_missing(cell: str) -> bool:
    return cell in MISSING or cell in _MISSING_NUMBER


class Evidence:
    """What all the cells of a column so far could be."""

    def __init__(self, declared: pa.DataType | None) -> None:
        self._declared = declared
        self.seen = False
        self.boolean = declared is None
        self.marks = {".", ","} if declared is None or pa.types.is_floating(declared) else set()
        self.signs: set[str] = set()  # those of ".,e" that its numbers have
        self.example = ""  # of a cell with a mark
        self._plain = True  # pyarrow can cast each cell as it is

    def see(self, column: pa.Array) -> None:
        if not (self.boolean or self.marks):
            return
        cells = column.drop_null()
        values = without_missing(cells, _ALL_MISSING_NUMBER).drop_null()
        self._plain &= len(values) == len(cells)
        if not len(values):
            return
        self.seen = True
        self.boolean = self.boolean and _all(values, _BOOLEAN)
        if self._declared is None and self.marks and _all(values, INTEGER):
            if not _casts(values, pa.int64()):
                self._plain = False
                if not _casts(pc.utf8_ltrim(values, "+"), pa.int64()):
                    self.marks = set()  # ids, which a float would round
            return
        self.marks = {m for m in self.marks if _all(values, NUMBER[m, self._declared is not None])}
        if self.marks:
            self._plain = self._plain and _casts(values, pa.float64())
            text = values.buffers()[2].to_pybytes()  # it may have missing cells too
            for sign, letters in {".": ".", ",": ",", "e": "eEiI"}.items():
                if sign in self.signs or not any(letter.encode() in text for letter in letters):
                    continue
                if len(found := values.filter(_matches(values, f"[{letters}]"))):
                    self.signs.add(sign)
                    self.example = self.example or found[0].as_py()

    def conclude(self, mark: str | None) -> tuple[pa.DataType, str]:
        """Its type and its style, given its decimal mark. None means that it holds no numbers."""
        style = "" if self._plain and mark != "," else mark or "."
        if self._declared is not None:
            return self._declared, mark or ""
        if not self.seen:
            return pa.null(), style
        if self.boolean:
            return pa.bool_(), style
        if mark is None:
            return pa.string(), ""
        return (pa.float64() if self.signs & {mark, "e"} else pa.int64()), style


def convert(column: pa.ChunkedArray, kind: pa.DataType, style: str) -> pa.ChunkedArray:
    """`style` is the decimal mark of cells that need tidying, or else empty."""
    if pa.types.is_string(kind):
        return column
    if pa.types.is_null(kind):
        return pa.nulls(len(column))
    if style:
        column = without_missing(column.combine_chunks(), _ALL_MISSING_NUMBER)
        other = "." if style == "," else ","
        column = pc.replace_substring_regex(column, rf"^\+|[{other}{_SPACES} ]", "")
        column = pc.replace_substring(column, ",", ".") if style == "," else column
    return column.cast(kind)


def unfit(column: pa.Array, kind: pa.DataType) -> list[int]:
    """The positions of the cells that cannot have a type that the user has declared."""
    if pa.types.is_floating(kind):
        either = "|".join(NUMBER[mark, True] for mark in ".,")
        return list(pc.indices_nonzero(pc.invert(_matches(column, either))).to_pylist())
    if _casts(column, kind):
        return []
    return [at for at in range(len(column)) if not _casts(column.slice(at, 1), kind)]


def without_missing_numbers(column: pa.Array) -> pa.Array:
    return without_missing(without_missing(column), _ALL_MISSING_NUMBER)


def _matches(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, pattern)


def _all(values: pa.Array, pattern: str) -> bool:
    """Most columns that do not fit show it at once, and pyarrow compiles a pattern at each call."""
    first = values if len(values) <= _FEW else values[:8]
    if not all(map(re.compile(pattern, re.ASCII).match, first.to_pylist())):
        return False
    return len(values) <= _FEW or not _matches(values, pattern).false_count


def _casts(values: pa.Array, kind: pa.DataType) -> bool:
    try:
        values.cast(kind)
    except pa.ArrowException:
        return False
    return True
