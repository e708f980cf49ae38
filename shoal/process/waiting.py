"""Repeats work on storage that is away, for a process that has nothing else to do meanwhile."""

import time
from collections.abc import Callable
from typing import TypeVar

from shoal.process.logs import log
from shoal.process.outages import Outage, waiting_for_storage

T = TypeVar("T")


def wait_out(
    action: Callable[[], T],
    timeout: float,
    pause: Callable[[str, float], object] = lambda what, seconds: time.sleep(seconds),
) -> T:
    """Return what the action does once it raises no OSError. Raises ShoalError after `timeout`."""
    outage = Outage(timeout)
    while True:
        try:
            return action()
        except OSError as error:
            outage.check(error, time.monotonic())
            log.warning("waiting for %s", what := waiting_for_storage(error))
        pause(what, outage.pause(time.monotonic()))
