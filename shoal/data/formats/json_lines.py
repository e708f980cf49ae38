"""The "jsonl" format: a JSON object on each line."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from shoal.data.formats.lines import Lines
from shoal.data.formats.scan import MOST_RECORD_BYTES, Notes, Scan, Span
from shoal.errors import whole_number

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEEPEST = 800  # Python's own limit is near


class JsonLines(Lines):
    def __init__(
        self,
        *,
        encoding: str | None = None,
        max_record_bytes: int = MOST_RECORD_BYTES,
        max_depth: int = 128,
    ) -> None:
        super().__init__(encoding=encoding, max_record_bytes=max_record_bytes)
        self._deepest = whole_number("max_depth", max_depth, 1, _DEEPEST)

    def scan(self, file: Scan) -> Iterator[Span]:
        number, record, floats = 0, 0, file.notes.floats
        for span in super().scan(file):
            for number, line in enumerate(span.data.splitlines(), number + 1):  # noqa: B020
                if not line.strip():
                    continue
                if not record and (line.lstrip().startswith(b"[") or line.strip() == b"{"):
                    raise file.refusal(
                        "is one JSON value, not an object on each line",
                        "Convert it, as with `jq -c '.[]'`.",
                    )
                if len(line) > self._deepest and _depth(line, self._deepest) > self._deepest:
                    raise file.refusal(
                        f"is nested over {self._deepest} deep in line {number}",
                        "If that is right, raise format_options['max_depth'].",
                    )
                try:
                    row = self.parse(line)
                    floats.update(key for key in row.keys() - floats if _has_float(row[key]))
                except ValueError as error:
                    file.note_bad(record, f"line {number}: {error}")
                record += 1
            yield span

    def parse(self, record: bytes) -> Any:
        try:
            # Files that were joined may each have had a byte-order mark.
            value = json.loads(super().parse(record).removeprefix("\ufeff"))
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not JSON ({error.msg}: column {error.colno})") from None
        if not isinstance(value, dict):
            raise ValueError(f"it is a JSON {type(value).__name__}, not an object")
        return value

    def parser(self, notes: Sequence[Notes]) -> Callable[[bytes], Any]:
        """Writers drop the ".0" of a whole number, but a column must have one type in all batches."""
        floats = {key for each in notes for key in each.floats}

        def parse(record: bytes) -> Any:
            row = self.parse(record)
            return row | {key: _as_floats(row[key]) for key in floats & row.keys()}

        return parse if floats else self.parse


def _has_float(value: Any) -> bool:
    return type(value) is float or (type(value) is list and any(map(_has_float, value)))


def _as_floats(value: Any) -> Any:
    if type(value) is list:
        return [item if type(item) is float else _as_floats(item) for item in value]
    return float(value) if type(value) is int and abs(value) <= 2**53 else value


def _depth(line: bytes, limit: int) -> int:
    """Or some number that is within the limit, if it plainly is."""
    if line.count(b"[") + line.count(b"{") <= limit:
        return 0
    brackets = _STRING.sub(b"", line).translate(None, _NOT_BRACKETS)
    return max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0)
