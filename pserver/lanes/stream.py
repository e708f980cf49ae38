"""Serves gRPC lanes, which carry everything in chunks on one stream."""

from collections.abc import Iterator
from contextlib import closing, suppress

import grpc

from shoal.lane import frames
from shoal.pserver.lanes.requests import replies
from shoal.pserver.shard import Shard


def stream_handler(shard: Shard) -> grpc.GenericRpcHandler:
    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(
        lambda requests, _: serve_stream(shard, requests)
    )
    return grpc.method_handlers_generic_handler(frames.LANE_SERVICE, {frames.LANE_METHOD: handler})


def serve_stream(shard: Shard, requests: Iterator[bytes]) -> Iterator[bytes]:
    reader = frames.ChunkReader(requests)
    with suppress(EOFError, grpc.RpcError), closing(replies(shard, reader)) as outgoing:
        for header, tensors in outgoing:
            yield from frames.chunks(header, tensors)
