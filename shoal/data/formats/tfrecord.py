"""The "tfrecord" format. A record is a u64 length, its checksum, the data, and the data's checksum."""

import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import google_crc32c

from shoal.data.formats import scan
from shoal.data.formats.scan import RecordFormat, Scan, Span, byte_limit, read_up_to

_HEADER, _SUM = struct.Struct("<QI"), struct.Struct("<I")


class TFRecord(RecordFormat):
    def __init__(self, *, max_record_bytes: int = scan.MOST_RECORD_BYTES) -> None:
        self._longest = byte_limit("max_record_bytes", max_record_bytes)

    def scan(self, file: Scan) -> Iterator[Span]:
        held: list[bytes] = []
        start = offset = record = 0
        with file.stream() as stream:
            while header := read_up_to(stream, _HEADER.size):
                body, length = b"", 0
                if len(header) == _HEADER.size:
                    if not is_header(header):
                        raise file.refusal(
                            f"is corrupt or no TFRecord at offset {offset}: a length's checksum is "
                            "wrong, so nothing after it can be found",
                            "Check format, or copy it again.",
                        )
                    if (length := _HEADER.unpack(header)[0]) > self._longest:
                        what = f"at offset {offset} a record"
                        raise file.too_large(what, "max_record_bytes", self._longest)
                    body = read_up_to(stream, length + _SUM.size)
                if len(body) < length + _SUM.size:
                    file.note_bad(record, f"offset {offset}: the file is cut short in this record")
                elif _checksum(body[:length]) != body[length:]:
                    file.note_bad(record, f"offset {offset}: the record's checksum is wrong")
                held += header, body
                offset, record = offset + len(header) + len(body), record + 1
                if offset - start >= scan.SPAN_BYTES:
                    yield Span(b"".join(held), len(held) // 2)
                    held, start = [], offset
        if held:
            yield Span(b"".join(held), len(held) // 2)

    def split(self, spans: bytes) -> list[bytes]:
        records, at = [], 0
        while at < len(spans):
            start = at + _HEADER.size
            end = start + int.from_bytes(spans[at : at + 8], "little")
            records.append(spans[start:end])
            at = end + _SUM.size
        return records


def is_header(head: bytes) -> bool:
    return _checksum(head[:8]) == head[8 : _HEADER.size]


def whole_records(data: bytes) -> tuple[list[bytes], int]:
    """Those that come before any that is cut short or damaged, and the bytes that they take."""
    records, at = [], 0
    while is_header(header := data[at : at + _HEADER.size]):
        end = at + _HEADER.size + _HEADER.unpack(header)[0]
        if _checksum(record := data[at + _HEADER.size : end]) != data[end : end + _SUM.size]:
            break
        records.append(record)
        at = end + _SUM.size
    return records, at


def write_tfrecord(file: BinaryIO, records: Iterable[bytes]) -> None:
    for record in records:
        length = len(record).to_bytes(8, "little")
        file.write(b"".join((length, _checksum(length), record, _checksum(record))))


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TensorFlow does."""
    crc = google_crc32c.value(data)
    return _SUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
