"""Writes a shard's snapshots, one at a time, while its pushes go on."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from shoal.checkpoint import folders
from shoal.files import Location
from shoal.process.allocator import return_freed_memory
from shoal.proto.job_pb2 import RowFile
from shoal.proto.pserver_pb2 import WriteReply
from shoal.pserver.refusal import RefusedError
from shoal.pserver.snapshot import Snapshot
from shoal.pserver.state import ShardState

_ASKED_WITHIN_SECONDS = 10.0  # to write a snapshot, or else its master has dropped it


class Saver:
    """Its callers hold the shard's lock, except for `write`."""

    def __init__(self, changed: threading.Condition) -> None:
        self._changed = changed
        self._current: tuple[ShardState, Snapshot] | None = None
        self._newest = 0, 0, 0  # generation, term and attempt
        self._room, self._asked_by = 0, 0.0

    def holds_pushes(self) -> bool:
        """Whether the rows that were copied aside have used up their memory."""
        if not self._current or self._current[1].rows.copied_bytes <= self._room:
            return False
        if not self._current[1].begun and time.monotonic() > self._asked_by:
            self.give_up()
        return bool(self._current)

    def begin(self, state: ShardState, folder: Location, last: Sequence[RowFile]) -> None:
        # A late copy of a request must not rewrite a checkpoint.
        name = folders.parse(folder.name)
        if not name or (age := (name.generation, name.term, name.attempt)) <= self._newest:
            raise RefusedError("it has begun that checkpoint already, or a later one")
        self.give_up()
        self._current, self._newest = (state, state.snapshot(folder, last)), age
        self._asked_by = time.monotonic() + _ASKED_WITHIN_SECONDS
        self._room, state.tables.saving = state.tables.room_for_copies(), True

    def write(self, folder: Location) -> WriteReply:
        with self._changed:
            if not self._current or self._current[1].folder != folder or self._current[1].begun:
                raise RefusedError("it has no such snapshot to write")
            state, snapshot = self._current
            snapshot.begun = True
        try:
            reply = snapshot.write(partial(self._guard, snapshot))
            with self._guard(snapshot):
                state.tables.chain.note_written(reply.rows)
            return reply
        finally:
            with self._changed:
                if self._is_current(snapshot):
                    self.give_up()
            if state.tables.all:
                return_freed_memory()

    def give_up(self) -> None:
        if self._current:
            state, snapshot = self._current
            snapshot.rows.end()
            self._current, state.tables.saving = None, False
            self._changed.notify_all()

    def _is_current(self, snapshot: Snapshot) -> bool:
        return bool(self._current and self._current[1] is snapshot)

    @contextmanager
    def _guard(self, snapshot: Snapshot) -> Iterator[None]:
        with self._changed:
            if not self._is_current(snapshot):
                raise RefusedError("it has given up that snapshot")
            yield
