"""The master's gRPC service. It answers only while this process leads."""

import grpc

from shoal.cluster.membership import Membership
from shoal.cluster.net.rpc import POLL_SECONDS
from shoal.master.training import Dispatcher
from shoal.proto import master_pb2 as pb
from shoal.proto import master_pb2_grpc


class MasterService(master_pb2_grpc.MasterServicer):
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._dispatcher: Dispatcher | None = None

    def serve(self, dispatcher: Dispatcher | None) -> None:
        with self._membership.changed:
            if self._dispatcher:
                self._dispatcher.closed = True
            self._dispatcher = dispatcher
            self._membership.changed.notify_all()

    def Join(self, request: pb.JoinRequest, context: grpc.ServicerContext) -> pb.JoinReply:
        # The master's view may lag the trainer's. It must not take a newcomer for a dead one.
        membership = self._membership
        if not membership.wait_for(
            lambda: self._dispatcher and request.trainer in membership.view.members, POLL_SECONDS
        ):
            return pb.JoinReply()
        return self._leading(request.master, context).join(request)

    def Next(self, request: pb.NextRequest, context: grpc.ServicerContext) -> pb.NextReply:
        if request.HasField("last") and not request.last.tasks:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the report names no task")
        return self._leading(request.master, context).next(request)

    def Take(self, request: pb.TakeRequest, context: grpc.ServicerContext) -> pb.TakeReply:
        dealer = self._leading(request.master, context).dealer
        return dealer.take(request) if dealer else pb.TakeReply(join=True)

    def Status(self, request: pb.StatusRequest, context: grpc.ServicerContext) -> pb.StatusReply:
        return self._leading(request.master, context).status()

    def status(self) -> pb.StatusReply | None:
        dispatcher = self._dispatcher
        return dispatcher.status() if dispatcher else None

    def _leading(self, addressee: str, context: grpc.ServicerContext) -> Dispatcher:
        dispatcher = self._dispatcher
        if not dispatcher or addressee != self._membership.id:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it is not the job's master")
        return dispatcher
