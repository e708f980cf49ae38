"""Reads and seals the shards' ledgers, and tells the dispatcher what they say."""

from collections.abc import Sequence
from pathlib import Path

from shoal.cluster.net.rpc import CallError
from shoal.cluster.watcher import Watcher
from shoal.data.plan import Plan
from shoal.master.decisions import common_ledger
from shoal.master.queues.async_queue import TaskQueue
from shoal.master.queues.base import Queue
from shoal.master.queues.sync_queue import StepQueue
from shoal.master.shards import Shards
from shoal.master.skips import check_skips
from shoal.master.training import Dispatcher
from shoal.proto import job_pb2, pserver_pb2


class Ledgers:
    def __init__(self, watcher: Watcher, shards: Shards, dispatcher: Dispatcher) -> None:
        self._changed, self._shards, self._dispatcher = watcher.changed, shards, dispatcher

    def load(self, generation: int, checkpoint: Path, plan: Plan) -> None:
        """Have the shards load, unless they have, and build the queue."""
        ledgers = [reply.ledger for reply in self._shards.load(checkpoint)]
        hooks = max((ledger.hooks for ledger in ledgers), key=lambda hooks: hooks.serial)
        # The last master may have died with a change on only some shards.
        if any(ledger.hooks.serial != hooks.serial for ledger in ledgers):
            ledgers = [reply.ledger for reply in self._shards.seal(0, hooks)]
        queue: Queue = (StepQueue if plan.sync else TaskQueue)(plan, ledgers)
        with self._changed:
            self._dispatcher.install(generation, queue)
            self._take_in(hooks, ledgers)

    def read(self) -> list[pserver_pb2.LedgerReply]:
        dispatcher, queue = self._dispatcher, self._queue()
        replies = self._shards.ledgers(queue.step)
        ledgers = [reply.ledger for reply in replies]
        with self._changed:
            queue.observe(ledgers)
            if _asks_for_barrier(ledgers):
                dispatcher.halted = True
                queue.halt()
            self._changed.notify_all()
        if agenda := dispatcher.roster.agenda:
            most_bad = dispatcher.roster.max_bad_records
            check_skips(ledgers[0], dispatcher.catalog, most_bad, agenda.goal[0])
        return replies

    def seal(self, hooks: job_pb2.Hooks) -> None:
        """Void every grant, and give the shards this state. The queue must be held."""
        dispatcher, queue = self._dispatcher, self._queue()
        try:
            replies = self._shards.seal(queue.step, hooks)
        except CallError:
            dispatcher.install(dispatcher.generation, None)  # only the shards know what they have
            raise
        ledgers = [reply.ledger for reply in replies]
        common, agenda = common_ledger(ledgers), dispatcher.roster.agenda
        if common and agenda and _asks_for_barrier(ledgers):
            self.seal(agenda.after_requests(common))
            return
        with self._changed:
            queue.observe(ledgers)
            dispatcher.sealed = common
            dispatcher.full = next((reply.full for reply in replies if reply.full), "")
            self._take_in(hooks, ledgers)

    def _take_in(self, hooks: job_pb2.Hooks, ledgers: Sequence[job_pb2.Ledger]) -> None:
        dispatcher = self._dispatcher
        dispatcher.hooks, dispatcher.barrier = hooks, self._shards.barrier
        dispatcher.halted = _asks_for_barrier(ledgers)
        self._changed.notify_all()

    def _queue(self) -> Queue:
        assert self._dispatcher.queue
        return self._dispatcher.queue


def _asks_for_barrier(ledgers: Sequence[job_pb2.Ledger]) -> bool:
    return any(ledger.stop or ledger.save for ledger in ledgers)
