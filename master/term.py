"""One term of a master: from its election to a job that has a plan and a first checkpoint."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from shoal.checkpoint.folders import Name
from shoal.cluster.membership import Membership
from shoal.cluster.peers import Peers
from shoal.cluster.view import ENDS, JOB_KEY, View
from shoal.data.catalog import Catalog
from shoal.data.index import check_unchanged, index_files
from shoal.data.reader import Reader
from shoal.data.sizes import make_plan
from shoal.errors import JobMismatchError, ShoalError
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
from shoal.process.waiting import wait_out
from shoal.proto.job_pb2 import Job, Ledger, Manifest

T = TypeVar("T")

_MOST_REASON_CHARACTERS = 20_000


class Term:
    def __init__(
        self, membership: Membership, peers: Peers, settings: Settings, folder: Path, view: View
    ) -> None:
        self._membership, self._peers, self._elected_in = membership, peers, view
        self._settings, self._dir = settings, folder
        self._record = JobRecord(membership, view)
        self._files = CheckpointFiles(folder, settings.keep_checkpoints)
        self._run, self._background = Run(membership), Background(membership, self._check_not_over)
        self._replaceable: Name | None = None  # the newest checkpoint, if the job may start afresh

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
        with ExitStack() as claim:
            self._wait_out(lambda: claim.enter_context(claim_folder(self._dir, "job", job_id)))
            try:
                self._on_disk(note_store, self._dir, self._settings)
                self._lead(service, job_id)
            except ShoalError as error:
                reason = str(error)
                if len(reason) > _MOST_REASON_CHARACTERS:
                    half = _MOST_REASON_CHARACTERS // 2
                    reason = f"{reason[:half]}\n...\n{reason[-half:]}"
                self._record.write(state=Job.FAILED, reason=reason, shards=[])

    def _lead(self, service: MasterService, job_id: str) -> None:
        membership, record, files = self._membership, self._record, self._files
        roster, stored = self._open(service, job_id)
        manifest, stored = self._index(roster, stored)
        if not stored:
            record.write(checkpoint="", step=0, epoch=0)
            self._on_disk(files.start_afresh, self._replaceable)
        if manifest.spec.record_epochs:
            ledger = stored.ledger if stored else Ledger()
            reading = Reading(record.job.dir, manifest, ledger, self._members)
            begin = partial(service.serve, roster, reading)
            supervise_reading(membership, record, files, reading, begin, self._wait_out)
            return
        if not stored:
            self._initialize(roster, manifest)
        record.write(reason="")
        settings = self._settings
        training = Training(
            record.job, roster, manifest, settings.task_timeout, settings.storage_timeout
        )
        service.serve(roster, training)
        Supervisor(membership, self._peers, settings, record, files, training).run()

    def _open(self, service: MasterService, job_id: str) -> tuple[Roster, Manifest | None]:
        """Write this term into the record, and return its roster and the checkpoint to go on from.

        An ended job is opened only once a trainer has joined, to take it further.
        """
        record, job = self._record, self._record.job
        ended, failed = job.state in ENDS, job.state == Job.FAILED
        name, stored = self._on_disk(self._find_newest) or (None, None)
        # A job that failed before it had saved any work may start again with another script or data.
        provisional = job.provisional and (failed or job.state == Job.WAITING)
        if stored and (provisional or (failed and not stored.ledger.steps)):
            self._replaceable, stored = name, stored if stored.ledger.steps else None
        term, generation = self._files.highest
        opening: dict[str, Any] = {
            "id": job_id,
            "dir": str(self._dir),
            "term": max(job.term, term) + 1,
            "generation": max(job.generation, generation),
            "pservers": job.pservers or self._settings.shards,
            "pservers_flag": self._settings.shards,
            "grpc_only": self._settings.transport == "grpc",
            "provisional": bool(self._replaceable),
            "reason": "",
        }
        if not ended:
            record.write(**opening)
        spec = stored.spec if stored and not self._replaceable else None
        roster = Roster(str(self._dir), spec, job.global_zero, self._members)
        if not ended:
            view = self._elected_in
            roster.take_over(view.has_shards(job), view.older_than(JOB_KEY), self._membership.id)
        service.serve(roster)
        if ended or not spec:
            self._wait_for(roster.all_limits)
        if ended:
            record.write(**opening, state=Job.WAITING, shards=[], goal=None)
        log.info("leads the job in term %d", record.job.term)
        return roster, stored

    def _find_newest(self) -> tuple[Name, Manifest] | None:
        """None only for a job that is known to be new."""
        job = self._record.job
        pointer = "" if job.state == Job.FAILED and not job.step else job.checkpoint
        return self._files.newest(pointer, expected=self._outlived_store())

    def _outlived_store(self) -> bool:
        """Whether some process has seen the job run, though the store has no trace of that."""
        return any(m.generation > self._record.job.generation for m in self._members().values())

    def _index(self, roster: Roster, stored: Manifest | None) -> tuple[Manifest, Manifest | None]:
        """What all of the job's checkpoints have in common, and the one that it still goes on from."""
        spec = roster.spec
        assert spec
        self._record.write(records_only=spec.record_epochs > 0)
        if spec.data.files and not self._record.job.shards:
            self._record.write(reason="the master to index the dataset")
        settled = bool(stored) and not self._replaceable
        files = self._on_disk(partial(index_files, spec.data, self._dir, read_before=settled))
        if stored and stored.spec == spec:
            try:
                check_unchanged(stored.files, files)
            except JobMismatchError:
                if settled:
                    raise
            else:
                manifest = Manifest(
                    spec=spec,
                    plan=stored.plan,
                    files=files,
                    origin=stored.origin,
                    embeddings=stored.embeddings,
                    schedule=stored.schedule,
                )
                return manifest, stored
        if stored:
            log.warning("the model or data has changed since the job failed, so it starts afresh")
        if files:
            with self._membership.changed:
                most_bad = max(limits.max_bad_records for limits in roster.all_limits())
            reader = self._on_disk(Reader, spec.data, Catalog(files), self._dir)
            self._background.run(reader.check_bad, most_bad)
        return Manifest(spec=spec, plan=make_plan(spec, files), files=files), None

    def _initialize(self, roster: Roster, manifest: Manifest) -> None:
        """Have one trainer write its initial values, which become checkpoint zero."""
        written = None
        while not written:
            self._record.write(reason="a trainer to write the initial values")
            self._wait_for(roster.live)
            name = self._on_disk(self._files.begin, self._record.job, 0)
            with self._membership.changing():
                if self._outlived_store():  # its values would be trained ones
                    raise DeposedError
                roster.ask_for_initial(str(self._files.folder(name)))
            self._wait_for(lambda: roster.initial() or roster.lacks_initializer())
            written = roster.initial()
        manifest.embeddings[:] = written.embeddings
        self._on_disk(self._files.complete, name, manifest, Ledger(), [written.initial])

    def _on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        return self._wait_out(lambda: self._background.run(work, *arguments))

    def _wait_out(self, action: Callable[[], T]) -> T:
        def pause(what: str, seconds: float) -> None:
            if self._record.job.state not in ENDS:
                self._record.write(reason=what)
            self._membership.wait_for(lambda: self._is_over() or self._is_stopped(), seconds)
            self._check_not_over()
            if self._is_stopped():
                raise ShoalError(f"The job was stopped while it waited for {what}")

        return wait_out(action, self._settings.storage_timeout, pause)

    def _members(self) -> Members:
        return self._membership.view.members

    def _is_over(self) -> bool:
        membership = self._membership
        return membership.leaving or self._run.over or not self._record.leading(membership.view)

    def _is_stopped(self) -> bool:
        return self._membership.view.stop and not self._run.awaited

    def _check_not_over(self) -> None:
        if self._is_over():
            raise DeposedError

    def _wait_for(self, predicate: Callable[[], object]) -> None:
        membership = self._membership

        def done() -> object:
            return predicate() or self._is_over() or self._is_stopped()

        with membership.changed:
            while not membership.wait_for(done, 1.0):
                membership.say_waiting()
            self._check_not_over()
            if not predicate():
                raise ShoalError("The job was stopped before it began.")
