"""Who runs the hook that is due at a barrier, and the validation that it waits for. Pure."""

from shoal.job.agenda import answers
from shoal.proto.job_pb2 import TRAIN_EPOCH_END, VALIDATION_END, Hook, Hooks, Ledger
from shoal.proto.master_pb2 import Answer, Call


class HookCalls:
    """A task of None is the hook itself. It has no time-out: a slow hook must not run twice."""

    def __init__(
        self, generation: int, hook: Hook.ValueType, hooks: Hooks, sealed: Ledger, now: float
    ) -> None:
        self.call = Call(
            generation=generation, serial=hooks.serial, hook=hook, step=sealed.steps, ledger=sealed
        )
        self.call.ledger.ClearField("skips")
        if hook != TRAIN_EPOCH_END:
            self.call.ledger.ClearField("scores")
        self.answer: Answer | None = None
        self._tasks = hooks.validation_tasks if hook == VALIDATION_END else 0
        self._results: dict[int, bytes] = {}
        self.result_bytes = 0
        self._held: dict[str, tuple[int | None, float]] = {}  # a task, and since when
        self._offered = now

    def is_for(self, hook: Hook.ValueType, hooks: Hooks, sealed: Ledger) -> bool:
        call = self.call
        return (call.hook, call.serial, call.step) == (hook, hooks.serial, sealed.steps)

    def take(self, trainer: str, global_zero: bool, now: float) -> Call | None:
        had = self._results.keys() | {task for task, _ in self._held.values()}
        task = next((task for task in range(self._tasks) if task not in had), None)
        if task is None and not (global_zero and self._hook_is_ready()):
            return None
        self._held[trainer] = task, now
        call = Call()
        call.CopyFrom(self.call)
        if task is None:
            call.results.extend(self._results[number] for number in range(self._tasks))
        else:
            call.task = task
            call.ClearField("ledger")
        return call

    def report(self, trainer: str, answer: Answer | None, now: float) -> None:
        """The trainer has nothing in hand. The first answer to each call wins."""
        if self._held.pop(trainer, None):
            self._offered = now
        if answer is None or not answers(answer, self.call):
            return
        if not answer.HasField("task"):
            self.answer = self.answer or answer
        elif 0 <= answer.task < self._tasks and answer.task not in self._results:
            self._results[answer.task] = answer.result
            self.result_bytes += len(answer.result)

    def held_by(self, trainer: str) -> tuple[int, int | None] | None:
        """A name for the trainer's call that lasts over tries."""
        return (self.call.serial, self._held[trainer][0]) if trainer in self._held else None

    def overdue(self, now: float, patience: float) -> dict[str, int | None]:
        return {t: task for t, (task, since) in self._held.items() if since + patience <= now}

    def unclaimed(self, now: float, patience: float) -> bool:
        """Whether global zero has left the hook waiting too long. The wait then starts anew."""
        if late := self._hook_is_ready() and self._offered + patience <= now:
            self._offered = now
        return late

    def _hook_is_ready(self) -> bool:
        """Whether all of its validation is in, and no trainer has it or has answered it."""
        taken = any(task is None for task, _ in self._held.values())
        return len(self._results) == self._tasks and not taken and not self.answer
