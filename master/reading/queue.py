"""Deals the tasks of a job that only serves records. Pure.

Tasks are numbered through all epochs. No epoch waits for the last, since nothing is trained.
"""

from collections.abc import Container
from itertools import count


class RecordQueue:
    def __init__(self, tasks: int, watermark: int) -> None:
        self._tasks = tasks
        self.watermark = watermark  # every task below this one is done
        self.held: dict[str, int] = {}
        self._dealt = watermark  # no task from this one on has been, in this term
        self._done: set[int] = set()
        self._returned: set[int] = set()

    @property
    def finished(self) -> bool:
        return self.watermark >= self._tasks

    def report(self, client: str, done: int | None) -> None:
        """The client has nothing in hand. Its task may have been dealt by an earlier master."""
        if done is not None and self.watermark <= done < self._tasks:
            self._done.add(done)
            self._returned.discard(done)
        if (task := self.held.pop(client, None)) is not None and self._is_open(task):
            self._returned.add(task)
        while self.watermark in self._done:
            self._done.remove(self.watermark)
            self.watermark += 1

    def keep_only(self, live: Container[str]) -> list[str]:
        """Take back the tasks of the others, and return who they were."""
        gone = [client for client in self.held if client not in live]
        for client in gone:
            self.report(client, None)
        return gone

    def take(self, client: str) -> int | None:
        if self._returned:
            self._returned.remove(task := min(self._returned))
        elif (task := next(filter(self._is_open, count(self._dealt)))) < self._tasks:
            self._dealt = task + 1
        else:
            return None
        self.held[client] = task
        return task

    def _is_open(self, task: int) -> bool:
        return task >= self.watermark and task not in self._done
