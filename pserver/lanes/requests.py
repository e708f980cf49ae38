"""One request on a lane, whichever kind of lane it came by."""

from collections.abc import Iterable

from google.protobuf.message import DecodeError

from shoal.lane.headers import MALFORMED, Exchange, Reply, encode
from shoal.lane.payload import Codec, Fill, pack_rows, row_headers, unpack_rows, value_views
from shoal.pserver.refusal import RefusedError
from shoal.pserver.shard import LaneState, Shard

OPENED = encode(Reply())
REFUSALS = (RefusedError, DecodeError, MemoryError, *MALFORMED)


def refusal(error: Exception) -> bytes:
    return encode(Reply(refusal=str(error) or "out of memory"))


def answer(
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
