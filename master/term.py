"""One term of a master: from its election to a job that has a plan and a first checkpoint."""

import logging
import secrets
from collections.abc import Callable
from pathlib import Path

from shoal.cluster.membership import Membership
from shoal.cluster.peers import Peers
from shoal.cluster.view import ENDS, View
from shoal.data.catalog import Catalog
from shoal.data.index import check_unchanged, index_files
from shoal.data.reader import Reader
from shoal.data.sizes import make_plan
from shoal.errors import ShoalError
from shoal.job import folder as job_dir
from shoal.job.record import DeposedError, Record
from shoal.master.checkpoints.files import Checkpoints
from shoal.master.reading.supervisor import Dealer
from shoal.master.service import MasterService
from shoal.master.supervisor import Supervisor
from shoal.master.training import Dispatcher
from shoal.process.settings import Settings
from shoal.proto import job_pb2
from shoal.proto.job_pb2 import Job

log = logging.getLogger("shoal")

_MOST_REASON_CHARACTERS = 20_000


class Term:
    def __init__(
        self, membership: Membership, peers: Peers, settings: Settings, folder: Path, view: View
    ) -> None:
        self._membership, self._peers = membership, peers
        self._settings, self._dir = settings, folder
        self._record = Record(membership, view)
        self._checkpoints = Checkpoints(folder, settings.keep_checkpoints)

    def lead(self, service: MasterService) -> None:
        """Return when the job has ended or this master has resigned.

        Raises DeposedError or StoreError when the term is cut short, and ShoalError if this master
        may not lead this job.
        """
        job = self._record.job
        if job.dir and job.dir != str(self._dir):
            raise ShoalError(
                f"Job {self._settings.job!r} has its folder at {job.dir!r}, not {str(self._dir)!r}. "
                "Pass that --dir, or start a new job with another --job."
            )
        job_id = job.id or secrets.token_hex(8)
        with job_dir.claim(self._dir, "job", job_id):
            job_dir.note_store(self._dir, self._settings)
            try:
                self._lead(service, job_id)
            except (ShoalError, OSError) as error:
                reason = str(error)
                if len(reason) > _MOST_REASON_CHARACTERS:
                    half = _MOST_REASON_CHARACTERS // 2
                    reason = f"{reason[:half]}\n...\n{reason[-half:]}"
                self._record.write(state=Job.FAILED, reason=reason, shards=[])

    def _lead(self, service: MasterService, job_id: str) -> None:
        record, checkpoints = self._record, self._checkpoints
        job = record.job
        term, generation = checkpoints.highest()
        term = max(job.term, term) + 1
        opening = {
            "id": job_id,
            "dir": str(self._dir),
            "term": term,
            "generation": max(job.generation, generation),
            "pservers": job.pservers or self._settings.shards,
            "pservers_flag": self._settings.shards,
            "grpc_only": self._settings.transport == "grpc",
            "reason": "",
        }
        if job.state not in ENDS:
            record.write(**opening)
        newest = checkpoints.newest()
        # A job that failed before it saved any work starts afresh, so its script or data may change.
        afresh = not newest or (job.state == Job.FAILED and not newest[1].ledger.steps)
        stored = None if afresh or not newest else newest[1]
        opened = Job(dir=str(self._dir), term=term, global_zero=job.global_zero)
        dispatcher = Dispatcher(self._membership, opened, stored.spec if stored else None)
        service.serve(dispatcher)

        if job.state in ENDS or not stored:
            self._wait_for(lambda: dispatcher.roster.joined)
        if job.state in ENDS:
            if newest and afresh:
                checkpoints.discard(newest[0])
            record.write(**opening, state=Job.WAITING, shards=[])
        log.info("leads the job in term %d", record.job.term)

        assert dispatcher.spec
        spec = dispatcher.spec
        record.write(records_only=spec.record_epochs > 0)
        if spec.data.files and not record.job.shards:
            record.write(reason="the master to index the dataset")
        files = index_files(spec.data, self._dir)
        if stored:
            check_unchanged(stored.files, files)
        elif files:
            with self._membership.changed:
                most = max(
                    join.limits.max_bad_records for join in dispatcher.roster.joined.values()
                )
            Reader(spec.data, Catalog(files), self._dir).check_bad(most)
        plan = stored.plan if stored else make_plan(spec, files)
        manifest = job_pb2.Manifest(spec=spec, plan=plan, files=files)
        if spec.record_epochs:
            ledger = stored.ledger if stored else job_pb2.Ledger()
            dealer = dispatcher.dealer = Dealer(
                self._membership, record, checkpoints, manifest, ledger
            )
            dealer.run(lambda: dispatcher.open(manifest))
            return
        if stored:
            manifest.origin, manifest.embeddings[:] = stored.origin, stored.embeddings
        else:
            self._initialize(dispatcher, manifest)
        record.write(reason="")
        dispatcher.open(manifest)
        Supervisor(
            self._membership, self._peers, self._settings, record, checkpoints, dispatcher
        ).run()

    def _initialize(self, dispatcher: Dispatcher, manifest: job_pb2.Manifest) -> None:
        """Have one trainer write its initial values, which become checkpoint zero."""
        members = self._membership
        self._record.write(reason="a trainer to write the initial values")
        while True:
            self._wait_for(lambda: dispatcher.roster.joined.keys() & members.view.members.keys())
            name = self._checkpoints.begin(self._record.job, 0)
            folder = str(self._checkpoints.folder(name))
            with members.changed:
                trainer = next(
                    (t for t in dispatcher.roster.joined if t in members.view.members), ""
                )
                dispatcher.initializer = trainer, folder
                members.changed.notify_all()
            if part := self._wait_for_part(dispatcher, trainer, folder):
                manifest.embeddings[:] = dispatcher.roster.joined[trainer].embeddings
                self._checkpoints.complete(name, manifest, job_pb2.Ledger(), [part])
                return

    def _wait_for_part(
        self, dispatcher: Dispatcher, trainer: str, folder: str
    ) -> job_pb2.Part | None:
        def written() -> bool:
            return trainer != "" and dispatcher.roster.joined[trainer].initial_folder == folder

        self._wait_for(lambda: written() or trainer not in self._membership.view.members)
        return dispatcher.roster.joined[trainer].initial if written() else None

    def _wait_for(self, predicate: Callable[[], object]) -> None:
        members = self._membership

        def done() -> bool:
            return members.leaving or members.over or not self._record.leading(members.view)

        def stopped() -> bool:
            return members.view.stop and not members.found_ended

        while not members.wait_for(lambda: predicate() or done() or stopped(), 1.0):
            members.say_waiting()
        if done():
            raise DeposedError
        if not predicate():
            raise ShoalError("The job was stopped before it began.")
