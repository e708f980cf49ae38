"""The shard's gRPC service."""

import errno
from collections.abc import Callable
from typing import TypeVar

from grpc import ServicerContext, StatusCode

from shoal.checkpoint.manifest import DamagedError
from shoal.cluster.net.rpc import STORAGE_FAILED
from shoal.errors import ShoalError
from shoal.proto import pserver_pb2 as pb
from shoal.proto import pserver_pb2_grpc
from shoal.pserver.lanes.tcp import TcpServer
from shoal.pserver.refusal import RefusedError
from shoal.pserver.shard import Shard
from shoal.update_rules.allowed import NotOfferedError

T = TypeVar("T")


class ShardService(pserver_pb2_grpc.ShardServicer):
    def __init__(self, shard: Shard, unix_socket: str = "", tcp: TcpServer | None = None) -> None:
        self._shard, self._unix_socket, self._tcp = shard, unix_socket, tcp

    def Load(self, request: pb.LoadRequest, context: ServicerContext) -> pb.LedgerReply:
        return _answer(self._shard.load, request, context)

    def ReadLedger(self, request: pb.LedgerRequest, context: ServicerContext) -> pb.LedgerReply:
        return _answer(self._shard.read_ledger, request, context)

    def Seal(self, request: pb.SealRequest, context: ServicerContext) -> pb.LedgerReply:
        return _answer(self._shard.seal, request, context)

    def Snapshot(self, request: pb.SaveRequest, context: ServicerContext) -> pb.LedgerReply:
        return _answer(self._shard.snapshot, request, context)

    def Write(self, request: pb.SaveRequest, context: ServicerContext) -> pb.WriteReply:
        return _answer(self._shard.write, request, context)

    def Measure(self, request: pb.Fence, context: ServicerContext) -> pb.MeasureReply:
        return _answer(self._shard.measure, request, context)

    def Doorbell(self, request: pb.Fence, context: ServicerContext) -> pb.DoorbellReply:
        _answer(self._shard.share, request, context)
        reply = pb.DoorbellReply(socket=self._unix_socket)
        if self._tcp:
            reply.port, reply.key = self._tcp.port, self._tcp.new_key()
        return reply


def _answer(method: Callable[..., T], request: object, context: ServicerContext) -> T:
    try:
        return method(request)
    except (RefusedError, NotOfferedError) as error:
        context.abort(StatusCode.FAILED_PRECONDITION, str(error))
    except DamagedError as error:
        context.abort(StatusCode.DATA_LOSS, str(error))
    except (OSError, MemoryError, ShoalError) as error:
        passing = isinstance(error, OSError) and error.errno != errno.ENOMEM
        code = STORAGE_FAILED if passing else StatusCode.RESOURCE_EXHAUSTED
        context.abort(code, str(error) or "out of memory")
