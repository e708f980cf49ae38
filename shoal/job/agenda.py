"""What a job does next: train, run a hook, or end. Pure.

Limits and callbacks are no part of the spec, so a later run may bring others.
"""

from dataclasses import dataclass, replace

from shoal.proto import job_pb2, master_pb2
from shoal.proto.job_pb2 import Hook, Hooks

SHOULD_STOP = "should_stop"  # the reason of a job that its own code ended
IDLE = "idle"  # and of one whose stream has had nothing new for its idle_timeout
ENDLESS = 2**62  # a step that is never reached
SAVED = "saved"  # the prefix of what save_checkpoint() keeps
MOST_SKIPPED_STEPS = 1000  # in a row, at which a job has diverged
# One message carries the results of all validation tasks to the trainer that merges them.
MOST_RESULT_BYTES = 200 << 20
TOO_MANY_RESULT_BYTES = (
    f"The metrics' states for one validation are over {MOST_RESULT_BYTES >> 20} MiB. Use metrics of "
    "a fixed size, such as AUROC(thresholds=10_000), or fewer records."
)
VALIDATION_HOOKS = (job_pb2.VALIDATION_START, job_pb2.VALIDATION_END)
CALL_FIELDS = ("generation", "serial", "hook", "step")  # what an answer repeats of its call
_IN_EPOCH = (job_pb2.TRAIN_EPOCH_START, job_pb2.STEP_END)


def _goal(limits: master_pb2.Limits, epoch_steps: int) -> tuple[int, str]:
    ends = [(ENDLESS, "")]
    if limits.HasField("max_epochs") and epoch_steps:
        ends.append((limits.max_epochs * epoch_steps, "max_epochs"))
    if limits.HasField("max_steps"):
        ends.append((limits.max_steps, "max_steps"))
    return min(ends)


def hooks_wanted(limits: master_pb2.Limits) -> master_pb2.Agenda | None:
    return limits.agenda if limits.HasField("agenda") else None


def is_multiple(count: int, interval: int) -> bool:
    """An interval of 0 means never."""
    return interval > 0 and count % interval == 0


def hook_name(hook: Hook.ValueType) -> str:
    return "on_" + Hook.Name(hook).lower()


def answers(answer: master_pb2.Answer, call: master_pb2.Call) -> bool:
    return all(getattr(answer, field) == getattr(call, field) for field in CALL_FIELDS)


@dataclass(frozen=True)
class Agenda:
    epoch_steps: int  # 0 for a stream, whose hooks have its current segment
    goal: tuple[int, str]  # the job's last step, and the name of the limit that sets it
    wanted: master_pb2.Agenda | None  # None if the job has no hooks
    # Of a stream.
    max_segments: int = ENDLESS
    idle_at: int = ENDLESS
    run: str = ""  # it may have no limit to raise, so a stop holds only for one run

    @classmethod
    def of(cls, limits: master_pb2.Limits, epoch_steps: int, run: str = "") -> "Agenda":
        agenda = cls(epoch_steps, _goal(limits, epoch_steps), hooks_wanted(limits))
        segments = limits.max_epochs if limits.HasField("max_epochs") else ENDLESS
        return agenda if epoch_steps else replace(agenda, max_segments=segments, run=run)

    def widened(self, other: "Agenda", goal: tuple[int, str]) -> "Agenda":
        """It goes as far as any of the three."""
        segments = max(self.max_segments, other.max_segments)
        return replace(self, goal=max(self.goal, other.goal, goal), max_segments=segments)

    def end(self, hooks: Hooks, step: int) -> str:
        """Why the job trains no further, or "". A stop holds until the limits are raised."""
        if step >= self.goal[0]:
            return self.goal[1]
        if hooks.segment.number - (step < hooks.segment.last_step) >= self.max_segments:
            return "max_epochs"
        if self.is_stopped(hooks):
            return SHOULD_STOP
        return IDLE if step >= self.idle_at else ""

    def is_stopped(self, hooks: Hooks) -> bool:
        asked = hooks.HasField("stopped_short_of") and hooks.stopped_in == self.run
        return asked and self.goal[0] <= hooks.stopped_short_of

    def starves(self, hooks: Hooks, step: int) -> bool:
        """Whether all that the job needs to go on is its stream's next segment."""
        return self._is_spent(hooks, step) and not (self.end(hooks, step) or self.due(hooks, step))

    def done(self, hooks: Hooks, step: int) -> bool:
        return bool(self.end(hooks, step)) and not self.due(hooks, step)

    def due(self, hooks: Hooks, step: int) -> Hook.ValueType:
        """The hook that must run before anything else, if any."""
        wanted, end = self.wanted, self.end(hooks, step)
        if not wanted:
            return job_pb2.NO_HOOK
        spent, epoch_end = self._is_spent(hooks, step), self._epoch_end(hooks)
        if not hooks.begun:
            return job_pb2.NO_HOOK if end or spent else job_pb2.FIT_START
        # It is past the epoch's end only if the job has run without hooks meanwhile.
        if hooks.last in (job_pb2.NO_HOOK, job_pb2.TRAIN_EPOCH_END) or step > epoch_end:
            start = job_pb2.NO_HOOK if spent else job_pb2.TRAIN_EPOCH_START
            return job_pb2.FIT_END if end else start
        if step > hooks.last_step and any(step % n == 0 for n in wanted.every_n_steps):
            return job_pb2.STEP_END
        epoch_over = bool(end) or step == epoch_end
        by_epoch = epoch_over and is_multiple(hooks.epoch + 1, wanted.val_every_n_epochs)
        trained = step > hooks.last_step or hooks.last != job_pb2.TRAIN_EPOCH_START
        if by_epoch or (trained and is_multiple(step, wanted.val_every_n_steps)):
            if hooks.last in _IN_EPOCH or step > hooks.last_step:
                return job_pb2.VALIDATION_START
            if hooks.last == job_pb2.VALIDATION_START:
                return job_pb2.VALIDATION_END
        return job_pb2.TRAIN_EPOCH_END if epoch_over else job_pb2.NO_HOOK

    def limit(self, hooks: Hooks, step: int) -> int:
        """The step that training may go on to, from this one."""
        if self.end(hooks, step) or self.due(hooks, step):
            return step
        last = self.goal[0] if self.epoch_steps else min(self.goal[0], hooks.segment.last_step)
        if not (wanted := self.wanted):
            return last
        periods = {self.epoch_steps, *wanted.every_n_steps, wanted.val_every_n_steps} - {0}
        return min([last, *((step // period + 1) * period for period in periods)])

    def after_hook(self, hooks: Hooks, answer: master_pb2.Answer) -> Hooks:
        new, hook = self._changed(answer.hooks, hooks, answer.step, answer.stop), answer.hook
        if hook in (job_pb2.FIT_START, job_pb2.FIT_END):
            new.begun = hook == job_pb2.FIT_START
        else:
            new.last, new.last_step = hook, answer.step
        if hook == job_pb2.TRAIN_EPOCH_START:
            steps = self.epoch_steps
            new.epoch = answer.step // steps if steps else hooks.segment.number - 1
        return new

    def after_opening(self, hooks: Hooks, segment: job_pb2.Segment) -> Hooks:
        new = self._changed(hooks, hooks, segment.plan.first_step, stop=False)
        del new.keep[:], new.drop[:]
        new.segment.CopyFrom(segment)
        return new

    def after_requests(self, ledger: job_pb2.Ledger) -> Hooks:
        """Take in what trainers have asked for while they trained."""
        new = self._changed(ledger.hooks, ledger.hooks, ledger.steps, ledger.stop)
        del new.keep[:], new.drop[:]
        if ledger.save:
            new.keep.append(kept_name(SAVED, ledger.steps))
        return new

    def _is_spent(self, hooks: Hooks, step: int) -> bool:
        return not self.epoch_steps and step >= hooks.segment.last_step

    def _epoch_end(self, hooks: Hooks) -> int:
        """Of the last epoch to have started. For an earlier segment, a step that is past."""
        if self.epoch_steps:
            return (hooks.epoch + 1) * self.epoch_steps
        return hooks.segment.last_step if hooks.epoch + 1 == hooks.segment.number else -1

    def _changed(self, base: Hooks, old: Hooks, step: int, stop: bool) -> Hooks:
        new = Hooks()
        new.CopyFrom(base)
        new.serial, new.step = old.serial + 1, step
        if stop:
            new.stopped_short_of, new.stopped_in = self.goal[0], self.run
        elif self.end(old, step) != SHOULD_STOP:
            new.ClearField("stopped_short_of")
        return new


def kept_name(prefix: str, step: int) -> str:
    return f"{prefix}-{step:08d}"
