"""The "lines" format: text with a record on each line."""

import re
from collections.abc import Iterator
from typing import Any

from shoal.data.formats import scan
from shoal.data.formats.scan import MOST_RECORD_BYTES, RecordFormat, Scan, Span, switch
from shoal.data.formats.text import SET_ENCODING, Text

_LINE_END = re.compile(rb"\r\n|\n|\r")


class Lines(RecordFormat):
    def __init__(
        self,
        *,
        skip_blank_lines: bool = True,
        encoding: str | None = None,
        max_record_bytes: int = MOST_RECORD_BYTES,
    ) -> None:
        self._skip_blank = switch("skip_blank_lines", skip_blank_lines)
        self._text = Text(encoding, max_record_bytes)

    def scan(self, file: Scan) -> Iterator[Span]:
        for block in self._text.blocks(file):
            start = 0
            while start < len(block):
                found = _LINE_END.search(block, start + scan.SPAN_BYTES)
                span = block[start : found.end() if found else None]
                yield Span(span, len(self.split(span)))
                start += len(span)

    def split(self, spans: bytes) -> list[bytes]:
        lines = spans.splitlines()
        return list(filter(bytes.strip, lines)) if self._skip_blank else lines

    def parse(self, record: bytes) -> Any:
        try:
            return record.decode()
        except UnicodeDecodeError as error:
            raise ValueError(f"byte {error.start + 1} is not UTF-8. {SET_ENCODING}") from None
