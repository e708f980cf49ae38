"""A lane's requests and their replies, whichever kind of lane carries them."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import nullcontext
from itertools import chain

from google.protobuf.message import DecodeError

from shoal.lane.frames import ChunkReader, SocketReader
from shoal.lane.headers import MALFORMED, Exchange, Reply, decode_exchange, encode
from shoal.lane.payload import (
    COMPRESSIONS,
    EXACT,
    Codec,
    Fill,
    Spans,
    pack_rows,
    row_headers,
    unpack_rows,
    value_views,
)
from shoal.proto.pserver_pb2 import Fence
from shoal.pserver.pacing import LEAST_BYTES, PUSH, REPLY
from shoal.pserver.refusal import RefusedError
from shoal.pserver.shard import LaneState, Shard
from shoal.tensors.blocks import lazy_memory

Reader = ChunkReader | SocketReader
Frame = tuple[bytes, Iterable[memoryview]]  # a header, and what follows it
SharedMemory = Callable[[Fence], memoryview]

_OPENED: Frame = encode(Reply()), ()


def replies(
    shard: Shard, reader: Reader, shared: SharedMemory | None = None
) -> Generator[Frame, None, None]:
    """Send each before you ask for the next. Raises EOFError, and what the reader does."""
    try:
        fence = Fence.FromString(reader.header())
        if shared:
            yield from _through_memory(shard, reader, shard.open_lane(fence, shared(fence)))
        else:
            yield from _with_tensors(shard, reader, fence)
    except (RefusedError, DecodeError, MemoryError, *MALFORMED) as error:
        yield encode(Reply(refusal=str(error) or "out of memory")), ()


def _through_memory(shard: Shard, reader: Reader, lane: LaneState) -> Iterator[Frame]:
    yield _OPENED
    while True:
        request = decode_exchange(reader.header())
        reply, rows = _answer(shard, lane, request, reader.fill, EXACT, EXACT)
        yield encode(reply), rows


def _with_tensors(shard: Shard, reader: Reader, fence: Fence) -> Iterator[Frame]:
    layout, pieces = shard.share(fence)
    if fence.compression not in ("", *COMPRESSIONS):
        raise RefusedError("it does not know that compression")
    memory, codec = lazy_memory(2 * layout.size), Codec(fence.compression)
    weights, gradients = (Spans(memory[at:], layout, pieces) for at in (0, layout.size))
    lane = shard.open_lane(fence, memory)
    yield _OPENED
    # A sync step needs every push before it has any reply, so there turns gain nothing.
    queued = shard.is_async and sum(piece.size for piece in pieces) >= LEAST_BYTES
    exact = False
    with shard.pacing.lane() as pace:
        while True:
            request = decode_exchange(reader.header())
            present = request.push.present if request.push else b""
            if pushes := len(present) == len(layout.counts):
                with shard.pacing.take(pace, PUSH) if queued else nullcontext():
                    gradients.unpack(present, codec, reader.fill)
            if codec.compresses and request.exact != exact:
                exact = request.exact
                lane.buffer.seen.fill(-1)  # the trainer has the weights in the other form
            back = EXACT if exact else codec
            reply, rows = _answer(shard, lane, request, reader.fill, codec, back)
            with shard.pacing.take(pace, REPLY) if queued and pushes else nullcontext():
                yield encode(reply), chain(weights.pack(reply.changed, back), rows)


def _answer(
    shard: Shard, lane: LaneState, request: Exchange, fill: Fill, inward: Codec, outward: Codec
) -> tuple[Reply, Iterable[memoryview]]:
    """Read the request's rows, and return the reply with its rows."""
    rows = unpack_rows(request.rows, fill, inward) if request.rows else ()
    if rows and not request.push:
        reply, values = shard.look_up(lane, rows)
        return reply, outward.pack(value_views(values))
    reply, changed = shard.exchange(lane, request, rows)
    if not changed:
        return reply, ()
    reply.rows = row_headers(changed)
    return reply, pack_rows(changed, outward)
