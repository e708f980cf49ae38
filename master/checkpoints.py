"""The checkpoints that one master's term finds, writes and prunes."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from shoal.checkpoint import folders
from shoal.checkpoint.folders import Name
from shoal.checkpoint.manifest import DamagedError, read_manifest, write_manifest
from shoal.cluster.rpc import CallError
from shoal.errors import ShoalError
from shoal.master.recovery import common_ledger
from shoal.master.shards import Shards
from shoal.proto import job_pb2

log = logging.getLogger("shoal")


class Checkpoints:
    """The folder says which exist, so a job resumes without its store.

    Any that has a manifest is a true state of the job, whether or not the pointer reached it.
    """

    def __init__(self, job_dir: Path, keep: int) -> None:
        self._dir, self._keep = job_dir, keep
        self._attempt = 0
        self._damaged: set[Name] = set()

    def folder(self, name: Name | str) -> Path:
        return folders.folder(self._dir, name)

    def highest(self) -> tuple[int, int]:
        """The highest term and generation that have written here."""
        names = folders.attempts(self._dir)
        return max((n.term for n in names), default=0), max(
            (n.generation for n in names), default=0
        )

    def newest(self) -> tuple[Name, job_pb2.Manifest] | None:
        """The newest that is not known to be damaged. None if the job has never had one."""
        names = folders.whole(self._dir)
        for name in names:
            if name not in self._damaged:
                try:
                    return name, read_manifest(self.folder(name))
                except DamagedError as error:
                    self.reject(str(name), str(error))
        if names:
            raise ShoalError(
                f"Every checkpoint in {str(self._dir)!r} is damaged, or the shards cannot see it. "
                "Put the folder on storage that all roles share, restore it, or start a new job "
                "with another --job and --dir."
            )
        return None

    def reject(self, name: str, why: str) -> None:
        log.warning("%s; going back to an earlier checkpoint", why)
        self._damaged |= {other for other in folders.attempts(self._dir) if str(other) == name}

    def begin(self, job: job_pb2.Job, step: int) -> Name:
        self._attempt += 1
        name = Name(job.term, self._attempt, job.generation, step)
        self.folder(name).mkdir(parents=True)
        return name

    def take(
        self,
        job: job_pb2.Job,
        shards: Shards,
        like: job_pb2.Manifest,
        ledger: job_pb2.Ledger,
        on_saved: Callable[[], None],
    ) -> Name | None:
        """Save the shards at this ledger. None if a trainer given up for dead pushed in between."""
        started, name = time.monotonic(), self.begin(job, ledger.steps)
        try:
            replies = shards.save(self.folder(name))
            if common_ledger([ledger, *(reply.ledger for reply in replies)]) is None:
                self.discard(name)
                return None
            on_saved()
            held = time.monotonic() - started
            shards.flush(self.folder(name))
            self.complete(name, like, ledger, [reply.part for reply in replies])
        except (CallError, OSError):
            self.discard(name)
            raise
        log.info("saved step %d, which held training for %.3f s", ledger.steps, held)
        return name

    def complete(
        self,
        name: Name,
        like: job_pb2.Manifest,
        ledger: job_pb2.Ledger,
        parts: Sequence[job_pb2.Part],
    ) -> job_pb2.Manifest:
        manifest = job_pb2.Manifest(
            spec=like.spec, plan=like.plan, files=like.files, ledger=ledger, parts=parts
        )
        write_manifest(self.folder(name), manifest)
        return manifest

    def discard(self, name: Name) -> None:
        with suppress(OSError):
            folders.remove(self._dir, name)

    def prune(self, committed: Name) -> None:
        try:
            folders.prune(self._dir, committed, self._keep, self._damaged)
        except OSError as error:
            log.warning("cannot remove old checkpoints: %s", error)
