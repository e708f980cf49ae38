"""A text file as blocks of whole lines in UTF-8, whatever it was saved in."""

import codecs
import re
from collections.abc import Iterator

from shoal.data.formats import scan
from shoal.data.formats.scan import Scan, by_magic, byte_limit
from shoal.errors import ShoalError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_LINE_END = re.compile(rb"[\r\n]")
# A character of UTF-8, a word of another alphabet, or a byte that Western text lacks.
_NOT_WESTERN = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xc0-\xff]{3}|[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d\xff]"
)
SET_ENCODING = "Save the file as UTF-8, or set format_options['encoding']."


class RestartError(Exception):
    """The file has turned out not to be UTF-8. Its notes have the encoding to scan it again in."""


class Text:
    def __init__(self, encoding: object, max_record_bytes: object) -> None:
        self._longest, self._encoding = byte_limit("max_record_bytes", max_record_bytes), ""
        if encoding is not None:
            try:
                "".encode(encoding), b"\0\0\0\0".decode(encoding, "replace")  # type: ignore[arg-type]
                self._encoding = codecs.lookup(str(encoding)).name.removesuffix("-sig")
            except (LookupError, TypeError, ValueError):
                raise ShoalError(
                    f"encoding must be a name such as 'utf-8' or 'cp1251', not {encoding!r}."
                ) from None

    def blocks(self, file: Scan) -> Iterator[bytes]:
        known = self._encoding or file.notes.facts.get("encoding") or _marked(file.head)
        encoding = file.notes.facts["encoding"] = known or "utf-8"
        file.notes.copied |= encoding != "utf-8"
        rest, longest = b"", self._longest
        for more in _as_utf8(file, encoding):
            if b"\0" in more:
                raise file.refusal(
                    "holds NUL bytes, so it is not text", f"Check format. {SET_ENCODING}"
                )
            first = _LINE_END.search(more)
            so_far = len(rest) + (first.start() if first else len(more))
            if so_far > longest and not rest.endswith(b"\r"):
                raise file.too_large("a line", "max_record_bytes", longest)
            text = rest + more
            # A CR at the end may be the start of a CRLF.
            end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, len(text) - 1)) + 1
            block, rest = text[:end], text[end:]
            known = known or self._decide(file, block)
            if len(block) > longest and max(map(len, block.splitlines())) > longest:
                raise file.too_large("a line", "max_record_bytes", longest)
            if block:
                yield block
        known = known or self._decide(file, rest)
        if rest:
            yield rest

    def _decide(self, file: Scan, block: bytes) -> str:
        """At the first bytes that are not UTF-8: the file is Windows-1252, or has bad records."""
        if is_utf8(block):
            return ""
        with file.stream() as stream:
            end = b""
            while more := stream.read(scan.READ_BYTES):
                if _NOT_WESTERN.search(end + more):
                    return "utf-8"
                end = more[-3:]
        file.notes.facts["encoding"] = "cp1252"
        raise RestartError


def is_utf8(block: bytes) -> bool:
    try:
        return block.isascii() or bool(block.decode())
    except UnicodeDecodeError:
        return False


def _marked(head: bytes) -> str:
    """UTF-16 without a mark shows by a NUL beside each ASCII character."""
    for encoding, pattern in (("utf-16-le", rb"([\t-~]\0){2}"), ("utf-16-be", rb"(\0[\t-~]){2}")):
        if re.match(pattern, head):
            return encoding
    return by_magic(head, _MARKS)


def _as_utf8(file: Scan, encoding: str) -> Iterator[bytes]:
    with file.stream() as stream:
        if encoding == "utf-8":
            if file.head.startswith(codecs.BOM_UTF8):
                file.notes.start = len(stream.read(len(codecs.BOM_UTF8)))
            yield from iter(lambda: stream.read(scan.READ_BYTES), b"")
            return
        decoder, done = codecs.getincrementaldecoder(encoding)(), 0
        try:
            while more := stream.read(scan.READ_BYTES):
                text = decoder.decode(more)
                yield (text if done else text.removeprefix("\ufeff")).encode()
                done += len(more)
            yield decoder.decode(b"", final=True).encode()
        except UnicodeError as error:
            where = f"near byte {done + getattr(error, 'start', 0)}"
            raise file.refusal(f"is cut or not {encoding} {where}", SET_ENCODING) from None
