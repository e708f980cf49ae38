"""Reads and seals the shards' ledgers, and tells the state of training what they say."""

import time
from pathlib import Path

from shoal.cluster.net.rpc import CallError
from shoal.cluster.watcher import Watcher
from shoal.master.background import Background
from shoal.master.shards import Shards
from shoal.master.training import Training
from shoal.proto.job_pb2 import Hooks
from shoal.proto.pserver_pb2 import LedgerReply


class Ledgers:
    def __init__(
        self, watcher: Watcher, shards: Shards, training: Training, background: Background
    ) -> None:
        self._changing, self._shards = watcher.changing, shards
        self._training, self._background = training, background

    def load(self, generation: int, checkpoint: Path) -> None:
        """Have the shards load, unless they have, and go on from what they hold."""
        ledgers = [reply.ledger for reply in self._background.run(self._shards.load, checkpoint)]
        hooks = max((ledger.hooks for ledger in ledgers), key=lambda hooks: hooks.serial)
        # The last master may have died with a change on only some shards.
        if any(ledger.hooks.serial != hooks.serial for ledger in ledgers):
            ledgers = [reply.ledger for reply in self._shards.seal(0, hooks)]
        with self._changing():
            self._training.load(generation, self._shards.barrier, ledgers, time.monotonic())

    def read(self) -> list[LedgerReply]:
        replies = self._shards.ledgers(self._training.step)
        with self._changing():
            self._training.observe([reply.ledger for reply in replies])
        return replies

    def seal(self, hooks: Hooks | None) -> None:
        """Void every grant, and give the shards this state of the hooks. Training must be held."""
        while hooks:
            try:
                replies = self._shards.seal(self._training.step, hooks)
            except CallError:
                self.forget()  # only the shards know what they have
                raise
            ledgers = [reply.ledger for reply in replies]
            full = next((reply.full for reply in replies if reply.full), "")
            with self._changing():
                hooks = self._training.note_seal(self._shards.barrier, ledgers, full)

    def forget(self) -> None:
        with self._changing():
            self._training.unload(time.monotonic())
