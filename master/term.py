"""One term of a master: from its election to a job that has a plan and a first checkpoint."""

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
from shoal.job.folder import claim_folder
from shoal.job.record import DeposedError, JobRecord
from shoal.job.run import Run
from shoal.job.stores import note_store
from shoal.master.background import Background
from shoal.master.checkpoints.files import CheckpointFiles
from shoal.master.reading.state import Reading
from shoal.master.reading.supervisor import supervise_reading
from shoal.master.roster import Members, Roster
from shoal.master.service import MasterService
from shoal.master.supervisor import Supervisor
from shoal.master.training import Training
from shoal.process.logs import log
from shoal.process.settings import Settings
from shoal.proto.job_pb2 import Job, Ledger, Manifest

_MOST_REASON_CHARACTERS = 20_000


class Term:
    def __init__(
        self, membership: Membership, peers: Peers, settings: Settings, folder: Path, view: View
    ) -> None:
        self._membership, self._peers = membership, peers
        self._settings, self._dir = settings, folder
        self._record = JobRecord(membership, view)
        self._files = CheckpointFiles(folder, settings.keep_checkpoints)
        self._run, self._background = Run(membership), Background(membership, self._check_not_over)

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
        with claim_folder(self._dir, "job", job_id):
            note_store(self._dir, self._settings)
            try:
                self._lead(service, job_id)
            except (ShoalError, OSError) as error:
                reason = str(error)
                if len(reason) > _MOST_REASON_CHARACTERS:
                    half = _MOST_REASON_CHARACTERS // 2
                    reason = f"{reason[:half]}\n...\n{reason[-half:]}"
                self._record.write(state=Job.FAILED, reason=reason, shards=[])

    def _lead(self, service: MasterService, job_id: str) -> None:
        membership, record, files = self._membership, self._record, self._files
        roster, stored = self._open(service, job_id)
        manifest = self._index(roster, stored)
        if manifest.spec.record_epochs:
            ledger = stored.ledger if stored else Ledger()
            reading = Reading(record.job.dir, manifest, ledger, self._members)
            supervise_reading(
                membership, record, files, reading, lambda: service.serve(roster, reading)
            )
            return
        if stored:
            manifest.origin, manifest.embeddings[:] = stored.origin, stored.embeddings
        else:
            self._initialize(roster, manifest)
        record.write(reason="")
        service.serve(roster, training := Training(record.job, roster, manifest))
        Supervisor(membership, self._peers, self._settings, record, files, training).run()

    def _open(self, service: MasterService, job_id: str) -> tuple[Roster, Manifest | None]:
        """Write this term into the record, and return its roster and the checkpoint to go on from.

        An ended job is opened only once a trainer has joined, to take it further.
        """
        record, job = self._record, self._record.job
        term, generation = self._files.highest()
        opening = {
            "id": job_id,
            "dir": str(self._dir),
            "term": max(job.term, term) + 1,
            "generation": max(job.generation, generation),
            "pservers": job.pservers or self._settings.shards,
            "pservers_flag": self._settings.shards,
            "grpc_only": self._settings.transport == "grpc",
            "reason": "",
        }
        if job.state not in ENDS:
            record.write(**opening)
        name, stored = self._files.newest() or (None, None)
        # A job that failed before it saved any work starts afresh, so its script or data may change.
        if stored and job.state == Job.FAILED and not stored.ledger.steps:
            stored = None
        roster = Roster(str(self._dir), stored and stored.spec, job.global_zero, self._members)
        service.serve(roster)
        if job.state in ENDS or not stored:
            self._wait_for(roster.all_limits)
        if job.state in ENDS:
            if name and not stored:
                self._files.discard(name)
            record.write(**opening, state=Job.WAITING, shards=[])
        log.info("leads the job in term %d", record.job.term)
        return roster, stored

    def _index(self, roster: Roster, stored: Manifest | None) -> Manifest:
        """What all of the job's checkpoints have in common."""
        spec = roster.spec
        assert spec
        self._record.write(records_only=spec.record_epochs > 0)
        if spec.data.files and not self._record.job.shards:
            self._record.write(reason="the master to index the dataset")
        files = self._background.run(index_files, spec.data, self._dir)
        if stored:
            check_unchanged(stored.files, files)
            return Manifest(spec=spec, plan=stored.plan, files=files)
        if files:
            with self._membership.changed:
                most_bad = max(limits.max_bad_records for limits in roster.all_limits())
            reader = self._background.run(Reader, spec.data, Catalog(files), self._dir)
            self._background.run(reader.check_bad, most_bad)
        return Manifest(spec=spec, plan=make_plan(spec, files), files=files)

    def _initialize(self, roster: Roster, manifest: Manifest) -> None:
        """Have one trainer write its initial values, which become checkpoint zero."""
        self._record.write(reason="a trainer to write the initial values")
        written = None
        while not written:
            self._wait_for(roster.live)
            name = self._files.begin(self._record.job, 0)
            with self._membership.changing():
                roster.ask_for_initial(str(self._files.folder(name)))
            self._wait_for(lambda: roster.initial() or roster.lacks_initializer())
            written = roster.initial()
        manifest.embeddings[:] = written.embeddings
        self._files.complete(name, manifest, Ledger(), [written.initial])

    def _members(self) -> Members:
        return self._membership.view.members

    def _is_over(self) -> bool:
        membership = self._membership
        return membership.leaving or self._run.over or not self._record.leading(membership.view)

    def _check_not_over(self) -> None:
        if self._is_over():
            raise DeposedError

    def _wait_for(self, predicate: Callable[[], object]) -> None:
        membership = self._membership

        def stopped() -> bool:
            return membership.view.stop and not self._run.awaited

        with membership.changed:
            while not membership.wait_for(lambda: predicate() or self._is_over() or stopped(), 1.0):
                membership.say_waiting()
            self._check_not_over()
            if not predicate():
                raise ShoalError("The job was stopped before it began.")
