"""The "lines" format: UTF-8 text with a record on each line."""

import codecs
import re
from collections.abc import Iterator
from typing import BinaryIO

from shoal.errors import ShoalError, whole_number

# A record is found by reading the span around it, so a span is about what a disk reads anyway.
_SPAN_BYTES = 4096
_READ_BYTES = 1 << 20
_LINE_END = re.compile(rb"\r\n|\n|\r(?=[^\n])")
_NOT_TEXT = {
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
    b"PAR1\x15": "Parquet",
}


class Lines:
    def __init__(self, *, skip_blank_lines: bool = True, max_record_bytes: int = 64 << 20) -> None:
        if not isinstance(skip_blank_lines, bool):
            raise ShoalError(f"skip_blank_lines must be True or False, not {skip_blank_lines!r}.")
        self._skip_blank = skip_blank_lines
        self._longest = whole_number("max_record_bytes", max_record_bytes, _READ_BYTES, 2**40)

    def spans(self, file: BinaryIO) -> Iterator[bytes]:
        """Cut a file, after any byte-order mark, into runs of whole lines."""
        self._skip_mark(file)
        rest = b""
        while more := file.read(max(_READ_BYTES, len(rest))):
            text, start = rest + more, 0
            while end := _LINE_END.search(text, start + _SPAN_BYTES):
                yield self._checked(text[start : end.end()], file)
                start = end.end()
            rest = self._checked(text[start:], file)
        if rest:
            yield rest

    def split(self, span: bytes) -> list[bytes]:
        lines = span.splitlines()
        return list(filter(bytes.strip, lines)) if self._skip_blank else lines

    def parse(self, record: bytes) -> str:
        try:
            return record.decode()
        except UnicodeDecodeError as error:
            raise ValueError(
                f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8."
            ) from None

    def _skip_mark(self, file: BinaryIO) -> None:
        head = file.read(8)
        for magic, kind in _NOT_TEXT.items():
            if head.startswith(magic):
                raise ShoalError(
                    f"{file.name!r} is {kind}, but format='lines' reads plain UTF-8 text. "
                    "Convert the file, or leave it out of the dataset."
                )
        file.seek(len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0)

    def _checked(self, span: bytes, file: BinaryIO) -> bytes:
        if len(span) > self._longest + _SPAN_BYTES:
            raise ShoalError(
                f"{file.name!r} has a line of over {self._longest} bytes. If it really is text, "
                "raise format_options['max_record_bytes']."
            )
        if b"\0" in span:
            raise ShoalError(
                f"{file.name!r} holds NUL bytes, so it is not UTF-8 text. "
                "Save it as UTF-8, or leave it out of the dataset."
            )
        return span
