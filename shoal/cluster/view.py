"""A job's keys in the store, and what they say at one moment."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from google.protobuf.message import Message

from shoal.cluster.store.interface import Snapshot
from shoal.cluster.store.messages import decode
from shoal.proto.job_pb2 import Job, Member, NodeEntry, Scale, ScriptEnd

JOB_KEY = "job"
MASTER_KEY = "master"  # the elected master's id, under its lease
PREDICTED_KEY = "predicted"  # written whenever a trainer's predict() gets on
SCALE_KEY = "scale"
SCRIPT_END_KEY = "script-end"
STOP_KEY = "stop"  # under the lease of whoever asks
MEMBER_PREFIX = "members/"
NODE_PREFIX = "nodes/"  # and a rank

MASTER, PSERVER, TRAINER = "master", "pserver", "trainer"
ENDS = (Job.FINISHED, Job.FAILED)
STOPPED = "stopped"  # the reason of a job that finished short of its limits


# Most keys are the same from one view to the next, so views share their messages: never change one.
@lru_cache(maxsize=1024)
def _decode(value: bytes, kind: type[Message]) -> Any:
    return decode(value, kind)


class View:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        entries = snapshot.entries
        registered = [
            (_decode(entry.value, Member), entry.revision)
            for key, entry in entries.items()
            if key.startswith(MEMBER_PREFIX)
        ]
        self._since = {member.id: member.since or revision for member, revision in registered}
        registered.sort(key=lambda pair: self._since[pair[0].id])
        self.members: dict[str, Member] = {member.id: member for member, _ in registered}
        in_order = sorted(
            (e.revision, e.value) for k, e in entries.items() if k.startswith(NODE_PREFIX)
        )
        nodes = (_decode(value, NodeEntry) for _, value in in_order)
        self.nodes: dict[int, NodeEntry] = {node.rank: node for node in nodes}  # oldest first
        job, scale = entries.get(JOB_KEY), entries.get(SCALE_KEY)
        self.job: Job = _decode(job.value, Job) if job else Job()
        self.scale: Scale = _decode(scale.value, Scale) if scale else Scale()
        self.stop = STOP_KEY in entries
        end = (
            _decode(entries[SCRIPT_END_KEY].value, ScriptEnd) if SCRIPT_END_KEY in entries else None
        )
        current = end and (end.job, end.run) == (self.job.id, self.job.run)
        self.script_end: ScriptEnd | None = end if current else None
        # The fit has finished, and the script has neither ended nor begun another.
        self.between_fits = self.job.awaits_script and not self.script_end
        self.over = self.job.state in ENDS and not self.between_fits
        elected = entries[MASTER_KEY].value.decode() if MASTER_KEY in entries else ""
        self.master = self.members.get(elected)

    def revision(self, key: str) -> int:
        entry = self.snapshot.entries.get(key)
        return entry.revision if entry else 0

    def older_than(self, key: str) -> set[str]:
        """The members that had registered when this key was last written."""
        return {id for id, since in self._since.items() if since < self.revision(key)}

    def lease(self, member: Member) -> int:
        return self.snapshot.entries[MEMBER_PREFIX + member.id].lease

    def leases(self) -> Iterator[tuple[Member | NodeEntry, int]]:
        for member in self.members.values():
            yield member, self.lease(member)
        for rank, node in self.nodes.items():
            yield node, self.snapshot.entries[f"{NODE_PREFIX}{rank}"].lease

    def wanted_shards(self, flag: int) -> int:
        """For a process with this --pservers."""
        return self.scale.pservers if self.scale.pservers_flag == flag else flag

    def wanted_trainers(self, flag: int) -> int:
        """For a node with this --trainers."""
        return self.scale.trainers if flag in self.scale.trainers_flags else flag

    def staying(self, role: str) -> list[Member]:
        """A role's members that have not been told to leave, oldest first."""
        return [m for m in self.members.values() if m.role == role and not m.leaving]

    def has_shards(self, job: Job) -> bool:
        """Whether every shard process of the job's generation still holds its lease."""
        return bool(job.shards) and all(shard.id in self.members for shard in job.shards)

    def serves(self, generation: int) -> bool:
        """Whether trainers can exchange with the shards of this generation."""
        job = self.job
        ready = job.records_only or self.has_shards(job)
        return job.state == Job.RUNNING and job.generation == generation and ready

    def waiting_for(self, trouble: str = "") -> str:
        """What keeps the job from running, in words. `trouble` is what the caller itself has met."""
        job, lacks = self.job, []
        if not self.master:
            lacks.append("a master")
        missing = max(1, job.pservers) - len(self.staying(PSERVER))
        if missing > 0 and not self.has_shards(job) and not job.records_only:
            count = f"{missing} shard{'s' * (missing > 1)}"
            lacks.append(f"{count} of {job.pservers}" if job.pservers else "shards")
        if not self.staying(TRAINER):
            lacks.append("a client" if job.records_only else "a trainer")
        if lacks:
            return " and ".join(lacks)
        if self.between_fits:
            return "the script to end, or to begin its next fit"
        if job.reason and job.state not in ENDS:
            return job.reason
        if trouble:
            return trouble
        if job.state == Job.WAITING or job.state in ENDS:
            return "a trainer to register its model and data"
        return "" if self.serves(job.generation) else "the shards to load a checkpoint"
