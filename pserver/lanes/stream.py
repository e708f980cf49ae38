"""Serves gRPC lanes, which carry everything in chunks on one stream."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain

import grpc

from shoal.lane import frames
from shoal.lane.headers import decode_exchange, encode
from shoal.lane.payload import COMPRESSIONS, EXACT, Codec, Spans
from shoal.proto import pserver_pb2 as pb
from shoal.pserver.lanes.requests import OPENED, REFUSALS, answer, refusal
from shoal.pserver.pacing import LEAST_BYTES, PUSH, REPLY
from shoal.pserver.refusal import RefusedError
from shoal.pserver.shard import Shard
from shoal.tensors.blocks import lazy_memory


def stream_handler(shard: Shard) -> grpc.GenericRpcHandler:
    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(
        lambda requests, _: serve_stream(shard, requests)
    )
    return grpc.method_handlers_generic_handler(frames.LANE_SERVICE, {frames.LANE_METHOD: handler})


def serve_stream(shard: Shard, requests: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from _exchange_chunks(shard, frames.ChunkReader(requests))
    except REFUSALS as error:
        yield from frames.chunks(refusal(error), ())
    except (EOFError, grpc.RpcError):
        return


def _exchange_chunks(shard: Shard, reader: frames.ChunkReader) -> Iterator[bytes]:
    fence = pb.Fence.FromString(reader.header())
    layout, pieces = shard.share(fence)
    if fence.compression not in ("", *COMPRESSIONS):
        raise RefusedError("it does not know that compression")
    memory, codec = lazy_memory(2 * layout.size), Codec(fence.compression)
    weights, gradients = (Spans(memory[at:], layout, pieces) for at in (0, layout.size))
    lane = shard.open_lane(fence, memory)
    yield from frames.chunks(OPENED, ())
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
            reply, rows = answer(shard, lane, request, reader.fill, codec, back)
            tensors = chain(weights.pack(reply.changed, back), rows)
            with shard.pacing.take(pace, REPLY) if queued and pushes else nullcontext():
                yield from frames.chunks(encode(reply), tensors)
