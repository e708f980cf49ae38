"""How missing values and numbers are spelled in CSV, and how such text becomes a column's type."""

import pyarrow as pa
import pyarrow.compute as pc

_ANYWHERE = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "\\N")
# These are missing values only among numbers. In a column of text they mean what they say.
_SIGNS = ("-", "--", "\u2013", "\u2014", "?", ".")
_WORDS = ("na", "Na", "NAN", "N.A.", "n.a.", "Null", "None", "none", "NONE", "nil")
_SPREADSHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#NUM!", "#REF!")
MISSING = (*_ANYWHERE, *_SIGNS, *_WORDS, *_SPREADSHEET_ERRORS)
_MISSING_TEXT, _MISSING_NUMBER = pa.array(_ANYWHERE), pa.array(MISSING)
_NULL = pa.scalar(None, pa.string())
_SPACES = "\u00a0\u202f'"  # which may stand between thousands too


def _number(mark: str, other: str, zeros: bool) -> str:
    whole = r"\d+" if zeros else r"0|[1-9]\d*"
    grouped = rf"[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+"
    grouped += rf"|[1-9]\d{{0,2}}( \d{{3}})+[{mark}]\d+"  # without decimals it may be a list
    digits = rf"(({whole}|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d{{1,3}})?"
    return rf"^[+-]?({digits}|(?i:inf|infinity))$"


# By decimal mark, and by whether leading zeros are allowed.
NUMBER = {(m, z): _number(m, o, z) for m, o in (".,", ",.") for z in (False, True)}


def without_missing(column: pa.Array, *, numbers: bool) -> pa.Array:
    """With nulls for the cells that are missing values among numbers, or else among text."""
    absent = pc.is_in(column, _MISSING_NUMBER if numbers else _MISSING_TEXT)
    return pc.if_else(absent, _NULL, column) if absent.true_count else column


def convert(column: pa.ChunkedArray, kind: pa.DataType, style: str) -> pa.ChunkedArray:
    """`style` is the decimal mark of cells that need tidying, or else empty."""
    if pa.types.is_string(kind):
        return column
    if pa.types.is_null(kind):
        return pa.nulls(len(column))
    if style:
        column = without_missing(column.combine_chunks(), numbers=True)
        other = "." if style == "," else ","
        column = pc.replace_substring_regex(column, rf"^\+|[{other}{_SPACES} ]", "")
        column = pc.replace_substring(column, ",", ".") if style == "," else column
    return column.cast(kind)


def checked(column: pa.Array, name: str, kind: pa.DataType | None, bad: dict[int, str]) -> pa.Array:
    """With nulls for missing values. A cell that cannot have a declared `kind` is added to `bad`."""
    if kind is None:
        return without_missing(column, numbers=False)
    if pa.types.is_string(kind):
        return column
    column = without_missing(column, numbers=True)
    if unfit := set(_unfit(column, kind)):
        values = column.to_pylist()
        for at in unfit:
            bad.setdefault(at, f"{values[at][:40]!r} in the column {name!r} is no {kind}")
        column = pa.array([None if at in unfit else v for at, v in enumerate(values)], pa.string())
    return column


def _unfit(column: pa.Array, kind: pa.DataType) -> list[int]:
    if pa.types.is_floating(kind):
        fits = pc.match_substring_regex(column, "|".join(NUMBER[mark, True] for mark in ".,"))
        return list(pc.indices_nonzero(pc.invert(fits)).to_pylist())
    if casts(column, kind):
        return []
    return [at for at in range(len(column)) if not casts(column.slice(at, 1), kind)]


def casts(values: pa.Array, kind: pa.DataType) -> bool:
    try:
        values.cast(kind)
    except pa.ArrowException:
        return False
    return True
