"""The "recordio" format of Paddle's Go master: chunks, each a header and then a packed payload.

Unpacked, a payload is a run of (u32 length, bytes), and so is a span of the copy.
"""

import mmap
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import cramjam

from shoal.data.formats import scan
from shoal.data.formats.scan import RecordFormat, Scan, Span, byte_limit, read_up_to

MAGIC = struct.pack("<I", 0x01020304)
_HEADER = struct.Struct("<4sIIII")  # magic, CRC-32, compressor, stored size, records
_PLAIN, _SNAPPY, _GZIP = range(3)
_MOST_SNAPPY_GAIN = 22
_WRITTEN_CHUNK_BYTES = 1 << 20


class RecordIO(RecordFormat):
    def __init__(self, *, max_chunk_bytes: int = 256 << 20) -> None:
        self._largest = byte_limit("max_chunk_bytes", max_chunk_bytes)

    def scan(self, file: Scan) -> Iterator[Span]:
        file.notes.copied = True
        offset = done = 0
        with file.stream() as stream:
            while header := read_up_to(stream, _HEADER.size):
                crc, compressor, size, count = self._checked(file, header, offset)
                stored = read_up_to(stream, size)
                try:
                    if len(header) < _HEADER.size or len(stored) < size:
                        raise ValueError("the file is cut short in this chunk")
                    if zlib.crc32(stored) != crc:
                        raise ValueError("the chunk's checksum is wrong")
                    payload = self._unpack(file, stored, compressor, offset)
                    cuts = _cuts(payload, count)
                except ValueError as error:
                    for record in range(done, done + (count := count or 1)):
                        file.note_bad(record, f"offset {offset}: {error}")
                    payload, cuts = bytes(4 * count), [(0, 4 * count, count)]
                for start, stop, records in cuts:
                    yield Span(payload[start:stop], records)
                offset, done = offset + len(header) + size, done + count

    def split(self, spans: bytes) -> list[bytes]:
        records, at = [], 0
        while at < len(spans):
            end = at + 4 + int.from_bytes(spans[at : at + 4], "little")
            records.append(spans[at + 4 : end])
            at = end
        return records

    def _checked(self, file: Scan, header: bytes, offset: int) -> tuple[int, int, int, int]:
        if not MAGIC.startswith(header[:4]):
            raise file.refusal(
                f"is corrupt or no RecordIO at offset {offset}: no chunk starts there",
                "Check format, or copy it again.",
            )
        if len(header) < _HEADER.size:
            return 0, _PLAIN, 0, 0
        _, crc, compressor, size, count = _HEADER.unpack(header)
        if compressor > _GZIP:
            raise file.refusal(
                f"is corrupt at offset {offset}, or has Paddle Fluid's layout, which Shoal cannot read",
                "Copy it again, or write it in the layout of Paddle's Go master.",
            )
        if size > self._largest:
            raise file.too_large(f"at offset {offset} a chunk", "max_chunk_bytes", self._largest)
        return crc, compressor, size, count

    def _unpack(self, file: Scan, stored: bytes, compressor: int, offset: int) -> bytes:
        limit = self._largest
        try:
            if compressor == _GZIP:
                payload = zlib.decompressobj(zlib.MAX_WBITS + 16).decompress(stored, limit + 1)
            elif compressor == _SNAPPY and stored:
                with mmap.mmap(-1, min(limit + 1, _MOST_SNAPPY_GAIN * len(stored))) as room:
                    payload = room[: cramjam.snappy.decompress_into(stored, room)]
            else:
                payload = stored
        except (zlib.error, cramjam.DecompressionError) as error:
            if "whole buffer" not in str(error):  # which is how cramjam says that it has no room
                raise ValueError(f"the chunk cannot be unpacked ({error})") from None
        else:
            if len(payload) <= limit:
                return payload
        raise file.too_large(f"at offset {offset} an unpacked chunk", "max_chunk_bytes", limit)


def _cuts(payload: bytes, count: int) -> list[tuple[int, int, int]]:
    """Each span's start, end and records."""
    cuts, start, at, held, found = [], 0, 0, 0, 0
    while at < len(payload) and found < count:
        at += 4 + int.from_bytes(payload[at : at + 4], "little")
        held, found = held + 1, found + 1
        if at - start >= scan.SPAN_BYTES or found == count:
            cuts.append((start, at, held))
            start, held = at, 0
    if (at, found) != (len(payload), count):
        raise ValueError(f"the chunk does not hold the {count} records that it claims")
    return cuts


def write_recordio(file: BinaryIO, records: Iterable[bytes]) -> None:
    payload, count = bytearray(), 0

    def flush() -> None:
        stored = bytes(cramjam.snappy.compress(bytes(payload)))
        file.write(_HEADER.pack(MAGIC, zlib.crc32(stored), _SNAPPY, len(stored), count) + stored)

    for record in records:
        payload += len(record).to_bytes(4, "little") + record
        count += 1
        if len(payload) >= _WRITTEN_CHUNK_BYTES:
            flush()
            payload, count = bytearray(), 0
    if count:
        flush()
