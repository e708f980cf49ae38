"""What a job does next: train, run a hook, or end. Pure.

Limits and callbacks are no part of the spec, so a later run may bring others.
"""

from dataclasses import dataclass

from shoal.proto import job_pb2, master_pb2
from shoal.proto.job_pb2 import Hook, Hooks

SHOULD_STOP = "should_stop"  # the reason of a job that its own code ended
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


def goal(limits: master_pb2.Limits, epoch_steps: int) -> tuple[int, str]:
    """The job's last step, and the name of the limit that sets it."""
    ends = []
    if limits.HasField("max_epochs"):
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
    epoch_steps: int
    goal: tuple[int, str]
    wanted: master_pb2.Agenda | None  # None if the job has no hooks

    @classmethod
    def of(cls, limits: master_pb2.Limits, epoch_steps: int) -> "Agenda":
        return cls(epoch_steps, goal(limits, epoch_steps), hooks_wanted(limits))

    def end(self, hooks: Hooks, step: int) -> str:
        """Why the job trains no further, or "". A stop holds until the limits are raised."""
        if step >= self.goal[0]:
            return self.goal[1]
        stopped = hooks.HasField("stopped_short_of") and self.goal[0] <= hooks.stopped_short_of
        return SHOULD_STOP if stopped else ""

    def done(self, hooks: Hooks, step: int) -> bool:
        return bool(self.end(hooks, step)) and not self.due(hooks, step)

    def due(self, hooks: Hooks, step: int) -> Hook.ValueType:
        """The hook that must run before anything else, if any."""
        wanted, end = self.wanted, self.end(hooks, step)
        if not wanted:
            return job_pb2.NO_HOOK
        if not hooks.begun:
            return job_pb2.NO_HOOK if end else job_pb2.FIT_START
        epoch_end = (hooks.epoch + 1) * self.epoch_steps
        # It is past the epoch's end only if the job has run without hooks meanwhile.
        if hooks.last in (job_pb2.NO_HOOK, job_pb2.TRAIN_EPOCH_END) or step > epoch_end:
            return job_pb2.FIT_END if end else job_pb2.TRAIN_EPOCH_START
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
        if not self.wanted:
            return self.goal[0]
        periods = {self.epoch_steps, *self.wanted.every_n_steps, self.wanted.val_every_n_steps} - {
            0
        }
        return min(self.goal[0], *((step // period + 1) * period for period in periods))

    def after_hook(self, hooks: Hooks, answer: master_pb2.Answer) -> Hooks:
        new, hook = self._changed(answer.hooks, hooks, answer.step, answer.stop), answer.hook
        if hook in (job_pb2.FIT_START, job_pb2.FIT_END):
            new.begun = hook == job_pb2.FIT_START
        else:
            new.last, new.last_step = hook, answer.step
        if hook == job_pb2.TRAIN_EPOCH_START:
            new.epoch = answer.step // self.epoch_steps
        return new

    def after_requests(self, ledger: job_pb2.Ledger) -> Hooks:
        """Take in what trainers have asked for while they trained."""
        new = self._changed(ledger.hooks, ledger.hooks, ledger.steps, ledger.stop)
        del new.keep[:], new.drop[:]
        if ledger.save:
            new.keep.append(kept_name(SAVED, ledger.steps))
        return new

    def _changed(self, base: Hooks, old: Hooks, step: int, stop: bool) -> Hooks:
        new = Hooks()
        new.CopyFrom(base)
        new.serial, new.step = old.serial + 1, step
        if stop:
            new.stopped_short_of = self.goal[0]
        elif self.end(old, step) != SHOULD_STOP:
            new.ClearField("stopped_short_of")
        return new


def kept_name(prefix: str, step: int) -> str:
    return f"{prefix}-{step:08d}"
