"""The master's gRPC service: it locks the term's state, and keeps callers waiting for news."""

import time
from collections.abc import Callable

import grpc

from shoal.cluster.membership import Membership
from shoal.cluster.net.rpc import POLL_SECONDS
from shoal.errors import DismissedError, JobMismatchError
from shoal.master.reading.state import Reading
from shoal.master.roster import Roster
from shoal.master.training import Assignment, Training
from shoal.proto import master_pb2 as pb
from shoal.proto import master_pb2_grpc


class MasterService(master_pb2_grpc.MasterServicer):
    def __init__(self, membership: Membership) -> None:
        self._membership, self._changed = membership, membership.changed
        self._roster: Roster | None = None  # while this process leads
        self._state: Training | Reading | None = None  # once the job has a plan too

    def serve(self, roster: Roster | None, state: Training | Reading | None = None) -> None:
        with self._membership.changing():
            self._roster, self._state = roster, state

    def Join(self, request: pb.JoinRequest, context: grpc.ServicerContext) -> pb.JoinReply:
        membership = self._membership
        with membership.changing():
            # The master's view may lag the trainer's. It must not take a newcomer for a dead one.
            if not self._poll(lambda: self._roster and request.trainer in membership.view.members):
                return pb.JoinReply()
            roster = self._leading(request.master, context)
            try:
                if not roster.gate.lets_in(request):
                    self._changed.notify_all()
                    self._poll(lambda: self._roster is not roster)
                    return pb.JoinReply()
                roster.admit(request)
            except DismissedError as error:
                return pb.JoinReply(dismissal=str(error))
            except JobMismatchError as error:
                return pb.JoinReply(refusal=str(error))
            self._changed.notify_all()
            self._poll(
                lambda: self._roster is not roster or self._state or roster.initial_folder(request)
            )
            if self._roster is roster and self._state:
                return self._state.welcome(request)
            return pb.JoinReply(initial_folder=roster.initial_folder(request))

    def Next(self, request: pb.NextRequest, context: grpc.ServicerContext) -> pb.NextReply:
        if request.HasField("last") and not request.last.tasks:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the report names no task")
        with self._changed:
            self._leading(request.master, context)
            training = self._state
            if not isinstance(training, Training) or not training.knows(request.trainer):
                return pb.NextReply(join=True)
            if not training.hear(request, time.monotonic()):
                self._changed.notify_all()
                return pb.NextReply()
            work = training.take(request, time.monotonic())
            # To wake all who wait for each report would make a barrier's cost cubic in the trainers.
            if work or not training.is_routine(request):
                self._changed.notify_all()
            return training.reply(request, work or self._wait_for_work(training, request))

    def Take(self, request: pb.TakeRequest, context: grpc.ServicerContext) -> pb.TakeReply:
        with self._changed:
            self._leading(request.master, context)
            if not isinstance(reading := self._state, Reading):
                return pb.TakeReply(join=True)
            reading.hear(request)
            self._changed.notify_all()
            deadline = time.monotonic() + POLL_SECONDS
            while not (reply := reading.take(request)) and self._wait(reading, deadline):
                pass
            return reply or pb.TakeReply()

    def Status(self, request: pb.StatusRequest, context: grpc.ServicerContext) -> pb.StatusReply:
        self._leading(request.master, context)
        return self.status() or pb.StatusReply()

    def status(self) -> pb.StatusReply | None:
        """None unless this process leads."""
        with self._changed:
            if self._state:
                return self._state.status(time.monotonic())
            return pb.StatusReply() if self._roster else None

    def _wait_for_work(self, training: Training, request: pb.NextRequest) -> Assignment | None:
        deadline, work = time.monotonic() + POLL_SECONDS, None
        while not work and training.knows(request.trainer) and self._wait(training, deadline):
            work = training.take(request, time.monotonic())
        if isinstance(work, pb.Grant):
            work.waited = True
            if training.sync:
                self._changed.notify_all()  # this may have dealt to the others too
        return work

    def _wait(self, state: Training | Reading, deadline: float) -> bool:
        """Wait for any change. False once the time is up, or the term is over."""
        if (left := deadline - time.monotonic()) > 0:
            self._changed.wait(left)
        return left > 0 and self._state is state

    def _poll(self, predicate: Callable[[], object]) -> bool:
        return self._membership.wait_for(predicate, POLL_SECONDS)

    def _leading(self, addressee: str, context: grpc.ServicerContext) -> Roster:
        if not self._roster or addressee != self._membership.id:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it is not the job's master")
        return self._roster
