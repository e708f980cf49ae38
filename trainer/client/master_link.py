"""A trainer's calls to whichever master leads."""

from collections.abc import Callable
from typing import Any

import grpc

from shoal.cluster.membership import Membership
from shoal.cluster.net.rpc import CallError
from shoal.cluster.peers import Peers
from shoal.cluster.view import View
from shoal.data.index import check_unchanged, index_files
from shoal.errors import PASSING_ERRNOS, DismissedError, JobMismatchError, ShoalError, StorageError
from shoal.files import Location, location
from shoal.job.run import Run
from shoal.job.spec import listed
from shoal.process.logs import log
from shoal.proto import job_pb2
from shoal.proto import master_pb2 as pb

_POLL_SECONDS = 10.0  # well over the master's own limit for a long poll
_GOODBYE_SECONDS = 2.0

# Saves the model's first values in a folder. It returns a manifest that has only their files.
WriteInitial = Callable[[Location], job_pb2.Manifest]


class MasterLink:
    """Each call raises CallError if the master does not answer, or the job moves on meanwhile."""

    def __init__(
        self,
        membership: Membership,
        peers: Peers,
        join: pb.JoinRequest,
        write_initial: WriteInitial,
    ) -> None:
        self._membership, self._peers, self._write_initial = membership, peers, write_initial
        self._unwritable: Location | None = None
        self._admitted = False  # so a master that refuses the token is the one at fault
        self._join, join.trainer = join, membership.id
        self.joined = False  # a new master has to be joined again
        self.term = 0  # in which it last joined
        self.holds_work = False  # as far as the master knows
        self.serial: int | None = None  # of the hooks' state that the trainer has
        self._forget_report()

    def join(self) -> pb.JoinReply | None:
        """None if the job has no plan yet."""
        # Until the master has noted the job's folder, a launcher's token cannot be found there.
        settled = not self._admitted and self._membership.view.job.dir
        term = self._membership.view.job.term
        try:
            reply: pb.JoinReply = self._call("Join", self._join, _POLL_SECONDS)
        except CallError as error:
            if settled and error.code == grpc.StatusCode.UNAUTHENTICATED:
                raise JobMismatchError(f"Cannot join the job: {error}.") from None
            raise
        self._admitted = True
        if reply.dismissal:
            raise DismissedError(reply.dismissal)
        if reply.refusal:
            raise JobMismatchError(reply.refusal)
        if reply.initial_folder:
            folder = location(reply.initial_folder)
            try:
                initial = self._write_initial(folder)
            except OSError as error:
                passing = error.errno in PASSING_ERRNOS
                if folder != self._unwritable and not passing:
                    self._unwritable = folder
                    return None  # the master may have given up on us, and pruned the folder
                raise (StorageError if passing else ShoalError)(
                    f"Cannot write the initial values to {str(folder)!r}: {error.strerror}. "
                    "The job's folder must be on storage that all roles see, with room to spare."
                ) from None
            self._join.initial.CopyFrom(initial)
            self._join.initial_folder = reply.initial_folder
        if reply.HasField("plan"):
            self._take_files(reply)
            if reply.changes and not self.term:
                log.warning("the job goes on with changes: %s", listed(list(reply.changes)))
            self.term = term
        self.joined = reply.HasField("plan")
        return reply if self.joined else None

    def begin(self, grant: pb.Grant) -> None:
        self.report.last.CopyFrom(grant)
        self.done = grant.start

    def next(self) -> pb.NextReply:
        """Send the report, and ask for work."""
        request = pb.NextRequest(
            trainer=self._membership.id, serial=self.serial, done=self.done, failure=self.failure
        )
        request.MergeFrom(self.report)
        timeout = _GOODBYE_SECONDS if request.leave else _POLL_SECONDS
        reply: pb.NextReply = self._call("Next", request, timeout)
        self.joined = not reply.join
        if self.joined:
            self.holds_work = reply.HasField("grant") or reply.HasField("call")
            self._forget_report()
        return reply

    def take(self, done: int | None, *, hurried: bool) -> pb.TakeReply:
        request = pb.TakeRequest(client=self._membership.id, done=done, hurried=hurried)
        reply: pb.TakeReply = self._call("Take", request, _POLL_SECONDS)
        self.joined = not reply.join
        return reply

    def _take_files(self, reply: pb.JoinReply) -> None:
        """A running job keeps the files that it has. This trainer may have them at other paths."""
        spec, paths = self._join.spec, [file.path for file in reply.files]
        if len(ours := spec.data.files) == len(paths):
            if ours != paths:
                files = index_files(spec, location(reply.dir), like=reply.files)
                check_unchanged(reply.files, files)
                del reply.files[:]
                reply.files.extend(files)
        elif differing := sorted(set(paths).symmetric_difference(ours)):
            log.warning(
                "the dataset has gained or lost %d files since the job began, such as %r; the job "
                "goes on with the files that it began with",
                *(len(differing), differing[0]),
            )
            ours[:] = paths

    def _forget_report(self) -> None:
        self.report = pb.NextRequest()  # what the master has not heard yet
        self.done = 0  # for the report: how far the last grant has got
        self.failure: pb.Failure | None = None  # for the report too

    def _call(
        self, method: str, request: pb.JoinRequest | pb.NextRequest | pb.TakeRequest, timeout: float
    ) -> Any:
        membership = self._membership
        master, generation = membership.view.master, membership.view.job.generation
        if not master:
            raise CallError("a master")
        request.master = master.id
        call = self._peers.call(master, method, request, timeout)

        def wanted(view: View) -> bool:
            same = view.master is not None and view.master.id == master.id
            ended = Run(membership).has_ended(self._join.run)
            return same and view.job.generation == generation and not ended

        return self._peers.gather([(master, call)], wanted)[0]
