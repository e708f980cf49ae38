"""A task's records in memory, and the form in which `decode` gets some of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Positions = range | Sequence[int]
Reasons = Mapping[int, str]  # why each record that indexing has found bad is so, by position


def _refuse_bad(bad: Reasons, positions: Positions) -> None:
    for position in positions if bad else ():
        if position in bad:
            raise ValueError(bad[position])


class RecordList:
    """Parsed anew each time, since `decode` may change what it gets."""

    def __init__(self, records: Sequence[Any], parse: Callable[[Any], Any], bad: Reasons) -> None:
        self.raw, self._parse, self.bad = records, parse, bad

    def pick(self, positions: Positions) -> list[Any]:
        """Raises ValueError if one of them is bad."""
        _refuse_bad(self.bad, positions)
        if isinstance(positions, range):
            raw = self.raw[positions.start : positions.stop]
        else:
            raw = [self.raw[position] for position in positions]
        return list(map(self._parse, raw))

    rows = pick

    def show(self, position: int) -> str:
        """The start of one, for a message. It may be empty."""
        record = self.raw[position]
        return repr(record[:80])[1:] if isinstance(record, bytes) and record else ""


class RecordColumns:
    """As RecordList, but `pick` gives a RecordBatch, and only `rows` plain Python records."""

    def __init__(self, batch: Any, bad: Reasons) -> None:
        self._batch, self.bad = batch, bad

    def pick(self, positions: Positions) -> Any:
        _refuse_bad(self.bad, positions)
        if isinstance(positions, range):
            return self._batch.slice(positions.start, len(positions))
        return self._batch.take(positions)

    def rows(self, positions: Positions) -> list[Any]:
        return list(self.pick(positions).to_pylist())

    def show(self, position: int) -> str:
        return "" if position in self.bad else str(self.rows(range(position, position + 1))[0])[:80]


Records = RecordList | RecordColumns
