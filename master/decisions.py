"""What the master should do next, and what it may conclude from the ledgers. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from shoal.proto import job_pb2


class Action(Enum):
    WAIT = auto()
    RECOVER = auto()  # raise the generation, on the shards that there are
    LOAD = auto()  # have the generation's shards load, and build the queue from their ledgers
    RECLAIM = auto()  # give dead and stalled trainers' tasks to others, and check the skips
    REWIND = auto()  # make the checkpoint that the trainers name the newest
    SEAL = auto()  # void all grants for the next hook, and give the shards what the last one left
    CHECKPOINT = auto()  # the barrier is reached: take one
    STOP = auto()  # end at the last checkpoint, since no later state is left
    FAIL = auto()  # with no checkpoint, since none can be taken
    RESIGN = auto()


class Barrier(Enum):
    """Why training is held. Where several hold, the first counts."""

    FAIL = auto()
    KEEP = auto()  # a checkpoint that the user wants
    FINISH = auto()
    STOP = auto()
    RELEASE = auto()  # a shard is leaving, or the job is resized
    FULL = auto()  # a shard has no room for more rows, so the job fails
    RESIGN = auto()  # the shards, and any other master, may be about to go too
    INTERVAL = auto()
    HOOKS = auto()  # the only one without a checkpoint


# Only a trainer can make unequal ledgers equal. Ending and leaving do not wait for one.
_IMPATIENT = (Barrier.FAIL, Barrier.STOP, Barrier.RELEASE, Barrier.RESIGN)


@dataclass(frozen=True, kw_only=True)
class Situation:
    intact: bool  # every shard process of the generation holds its lease
    enough_shards: bool  # there are as many as the job wants, leaving ones not counted
    shard_leaving: bool
    resized: bool
    stop: bool
    leaving: bool  # this master
    trainers: bool  # there is at least one
    failed: bool = False
    loaded: bool = False
    ledgers_due: bool = False
    rewind_due: bool = False
    keep_due: bool = False
    hooks_due: bool = False  # or a request from a trainer
    sealed: bool = False
    answered: bool = False  # a hook has returned, or a stream's next segment can be opened
    done: bool = False
    full: bool = False
    interval_over: bool = False
    backing_off: bool = False  # a checkpoint has just failed
    hurried: bool = False  # half of the grace period has gone on waiting for trainers
    busy: bool = False  # a grant is out
    level: bool = True

    @property
    def reached(self) -> bool:
        """Whether a barrier has nothing more to wait for."""
        waits = self.busy and (self.backing_off or not self.hurried)
        return not waits and (self.level or self.failed or not self.trainers)


def barrier(now: Situation) -> Barrier | None:
    checkpoints = {
        Barrier.FAIL: now.failed,
        Barrier.KEEP: now.keep_due,
        Barrier.FINISH: now.done,
        Barrier.STOP: now.stop,
        Barrier.RELEASE: now.shard_leaving or (now.resized and now.enough_shards),
        Barrier.FULL: now.full and not now.hooks_due,
        Barrier.RESIGN: now.leaving,
        Barrier.INTERVAL: now.interval_over,
    }
    reasons = ({} if now.backing_off else checkpoints) | {Barrier.HOOKS: now.hooks_due}
    can_level = now.level or now.trainers
    return next((r for r, due in reasons.items() if due and (can_level or r in _IMPATIENT)), None)


def next_action(now: Situation) -> Action:
    if (now.failed or now.leaving) and (now.backing_off or not (now.intact and now.loaded)):
        return Action.FAIL if now.failed else Action.RESIGN
    if now.rewind_due and not now.failed:
        return Action.REWIND
    if not now.intact:
        if now.stop:
            return Action.STOP
        return Action.RECOVER if now.enough_shards else Action.WAIT
    if not now.loaded:
        return Action.LOAD
    if now.answered:
        return Action.SEAL
    if now.ledgers_due:
        return Action.RECLAIM
    if not (reason := barrier(now)) or not now.reached:
        return Action.WAIT
    if reason is Barrier.HOOKS:
        return Action.WAIT if now.sealed else Action.SEAL
    return Action.CHECKPOINT


def during_io(now: Situation) -> tuple[Action, Barrier | None]:
    """Training goes on while a checkpoint is written, so hooks come due and trainers die then too."""
    now = replace(now, interval_over=False)
    action = next_action(now)
    return action if action in (Action.RECLAIM, Action.SEAL) else Action.WAIT, barrier(now)


def common_ledger(ledgers: Sequence[job_pb2.Ledger]) -> job_pb2.Ledger | None:
    """The ledger of a checkpoint, or None unless all shards have applied the same batches."""
    first = ledgers[0]
    for other in ledgers[1:]:
        if (other.epoch, other.watermark, other.open) != (first.epoch, first.watermark, first.open):
            return None
    common = job_pb2.Ledger()
    common.CopyFrom(first)
    common.stop = any(ledger.stop for ledger in ledgers)
    common.save = any(ledger.save for ledger in ledgers)
    # A batch that two trainers ran may have been skipped by only one. It is listed all the same.
    skips = {
        (s.batch.epoch, s.batch.task, s.batch.index, s.record if s.HasField("record") else -1): s
        for ledger in ledgers
        for s in ledger.skips
    }
    del common.skips[:]
    common.skips.extend(skips[key] for key in sorted(skips))
    return common
