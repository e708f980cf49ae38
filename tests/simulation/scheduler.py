"""Simulated time, processes, threads and locks, on greenlets."""

import heapq
import itertools
import queue
import secrets
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

from greenlet import getcurrent, greenlet


class Process:
    def __init__(self, name):
        self.name = name
        self.alive = True
        self.paused_until = 0.0
        self.on_death = []


class Scheduler:
    def __init__(self, random):
        self.random = random
        self.now = 0.0
        self.events = 0
        self._queue = []
        self._order = itertools.count()
        self._main = getcurrent()
        self._threads = set()

    def at(self, delay, action, process=None):
        """Run `action` later, unless the process is dead by then. It waits out a pause."""
        heapq.heappush(self._queue, (self.now + delay, next(self._order), action, process))

    def spawn(self, process, target, delay=0.0):
        thread = greenlet(target, self._main)
        thread.process = process
        self._threads.add(thread)
        self.at(delay, thread.switch, process)

    def current(self):
        return getcurrent().process

    def waker(self):
        """A function that resumes the current thread. Only its first call counts."""
        thread, woken = getcurrent(), []

        def wake():
            if not woken:
                woken.append(True)
                self.at(self.random.random() * 1e-4, thread.switch, thread.process)

        return wake

    def block(self):
        self._main.switch()

    def sleep(self, seconds):
        thread = getcurrent()
        if thread is not self._main:
            self.at(seconds, thread.switch, thread.process)
            self.block()

    def kill(self, process):
        """As SIGKILL does: no `finally` runs."""
        process.alive = False
        for action in process.on_death:
            action()

    def run(self, done, deadline):
        while self._queue and self.now < deadline and not done():
            self.now, _, action, process = heapq.heappop(self._queue)
            self.events += 1
            if process and process.alive and process.paused_until > self.now:
                self.at(process.paused_until - self.now, action, process)
            elif not process or process.alive:
                action()

    def close(self):
        """Unwind the threads, so that their files and memory are freed."""
        for thread in self._threads:
            while thread:
                try:
                    thread.throw()
                except Exception:  # a `finally` that met a simulation which has stopped
                    break

    def stand_ins(self):
        """Pairs of the real thing and its stand-in. Using a name that one lacks is an error."""

        def thread(target, args=(), name=None, daemon=None):
            process = getcurrent().process
            late = self.random.random() * 0.6 if self.random.random() < 0.05 else 0.0
            return SimpleNamespace(start=lambda: self.spawn(process, lambda: target(*args), late))

        modules = {
            threading: {
                "Thread": thread,
                "Lock": lambda: Condition(self, reentrant=False),
                "Condition": lambda lock=None: lock or Condition(self),
            },
            time: {"monotonic": lambda: self.now, "time": lambda: self.now, "sleep": self.sleep},
            queue: {"SimpleQueue": lambda: Queue(self)},
            secrets: {"token_hex": lambda size: self.random.randbytes(size).hex()},
        }
        yield ThreadPoolExecutor, lambda *_, **__: Executor(self)
        for module, names in modules.items():
            yield module, SimpleNamespace(**names)
            yield from ((getattr(module, name), stand_in) for name, stand_in in names.items())


class InlineExecutor(nullcontext):
    """For work whose result is waited for."""

    def __enter__(self):
        return self

    def submit(self, work, *args):
        result = work(*args)
        return SimpleNamespace(result=lambda: result)

    map = staticmethod(map)


class Executor:
    """One worker. Nobody may wait for a result, and an error fails the seed."""

    def __init__(self, scheduler):
        self._scheduler, self._changed, self._todo = scheduler, Condition(scheduler), deque()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._changed:
            self._changed.wait_for(lambda: not self._todo)

    def shutdown(self, wait):
        assert not wait

    def submit(self, work, *args):
        self._todo.append((work, args))
        if len(self._todo) == 1:
            self._scheduler.spawn(self._scheduler.current(), self._work)

    def _work(self):
        while self._todo:
            work, args = self._todo[0]
            work(*args)
            self._todo.popleft()
        self._changed.notify_all()


class Condition:
    """It is its own lock."""

    def __init__(self, scheduler, reentrant=True):
        self._scheduler, self._reentrant = scheduler, reentrant
        self._owner, self._depth = None, 0
        self._contenders, self._waiters = [], []

    def acquire(self):
        me, scheduler = getcurrent(), self._scheduler
        assert self._reentrant or self._owner is not me, "P4: a thread waits for its own lock"
        if self._owner is not me and scheduler.random.random() < 0.03:
            scheduler.sleep(scheduler.random.random() * 0.01)  # another thread gets in first
        while self._owner not in (None, me):
            self._contenders.append(scheduler.waker())
            scheduler.block()
        self._owner, self._depth = me, self._depth + 1

    def release(self, *_):
        self._depth -= 1
        if self._depth <= 0:
            self._owner, self._depth = None, 0
            while self._contenders:
                self._contenders.pop()()

    __enter__, __exit__ = acquire, release

    def wait(self, timeout=None):
        wake, depth = self._scheduler.waker(), self._depth
        self._waiters.append(wake)
        if timeout is not None:
            self._scheduler.at(timeout, wake)
        self._depth = 1
        self.release()
        self._scheduler.block()
        self.acquire()
        self._depth = depth

    def wait_for(self, predicate, timeout=None):
        deadline = None if timeout is None else self._scheduler.now + timeout
        while not (result := predicate()):
            if deadline is not None and self._scheduler.now >= deadline:
                break
            self.wait(None if deadline is None else deadline - self._scheduler.now)
        return result

    def notify_all(self):
        while self._waiters:
            self._waiters.pop()()


class Queue:
    def __init__(self, scheduler):
        self._scheduler, self._items, self._wake = scheduler, deque(), lambda: None

    def put(self, item):
        self._items.append(item)
        self._wake()

    def get(self):
        while not self._items:
            self._wake = self._scheduler.waker()
            self._scheduler.block()
        return self._items.popleft()
