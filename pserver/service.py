"""The shard's gRPC service."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from shoal.checkpoint.manifest import DamagedError
from shoal.errors import ShoalError
from shoal.proto import pserver_pb2 as pb
from shoal.proto import pserver_pb2_grpc
from shoal.pserver.shard import RefusedError, Shard


class ShardService(pserver_pb2_grpc.ShardServicer):
    def __init__(self, shard: Shard, unix_socket: str) -> None:
        self._shard, self._unix_socket = shard, unix_socket

    def Load(self, request: pb.LoadRequest, context: grpc.ServicerContext) -> pb.LedgerReply:
        with _as_status(context):
            return self._shard.load(request)

    def ReadLedger(
        self, request: pb.LedgerRequest, context: grpc.ServicerContext
    ) -> pb.LedgerReply:
        with _as_status(context):
            return self._shard.read_ledger(request)

    def Seal(self, request: pb.SealRequest, context: grpc.ServicerContext) -> pb.LedgerReply:
        with _as_status(context):
            return self._shard.seal(request)

    def Save(self, request: pb.SaveRequest, context: grpc.ServicerContext) -> pb.SaveReply:
        with _as_status(context):
            return self._shard.save(request)

    def Flush(self, request: pb.SaveRequest, context: grpc.ServicerContext) -> pb.FlushReply:
        with _as_status(context):
            return self._shard.flush(request)

    def Measure(self, request: pb.Fence, context: grpc.ServicerContext) -> pb.MeasureReply:
        with _as_status(context):
            return self._shard.measure(request)

    def Doorbell(self, request: pb.Fence, context: grpc.ServicerContext) -> pb.DoorbellReply:
        with _as_status(context):
            self._shard.share(request)
            return pb.DoorbellReply(socket=self._unix_socket)


@contextmanager
def _as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
    except DamagedError as error:
        context.abort(grpc.StatusCode.DATA_LOSS, str(error))
    except (OSError, MemoryError, ShoalError) as error:
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error) or "out of memory")
