"""A trainer's place in a job: one that `shoal trainer` has taken, or one in a job of its own."""

import logging
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

from shoal.cluster.membership import Membership
from shoal.cluster.net.access import Access
from shoal.cluster.view import TRAINER
from shoal.errors import JobFailedError, ShoalError
from shoal.job import folder as job_dir
from shoal.launch.local import Launcher
from shoal.process import logs
from shoal.process.settings import Settings

log = logging.getLogger("shoal")


@dataclass
class Seat:
    settings: Settings
    membership: Membership
    access: Access
    own_job: bool
    check: Callable[[], None] = lambda: None
    taken: bool = False
    # Set when the user's own loop is left with a batch in hand, to report the exception that did it.
    report_crash: Callable[[BaseException], None] | None = None

    def is_oldest(self) -> bool:
        """Whether this is the first trainer to have registered, of those that are left."""
        membership = self.membership
        membership.wait_for(lambda: membership.registered)
        trainers = (m.id for m in membership.view.members.values() if m.role == TRAINER)
        return next(trainers, None) == membership.id


# Set by `shoal trainer` before it runs the script.
on_cluster: Seat | None = None
open_loops: WeakSet[Generator[Any, None, None]] = WeakSet()


def close_loops() -> None:
    """Leave the job of an iterator that the script has kept in a variable."""
    for loop in list(open_loops):
        if not loop.gi_running:  # type: ignore[attr-defined]
            loop.close()


# Leaving a job needs threads, which `atexit` is too late for.
threading._register_atexit(close_loops)  # type: ignore[attr-defined]


def join(settings: Settings, *, own_job: bool) -> Seat:
    access = Access(settings)
    membership = Membership(job_dir.open_store(settings), TRAINER, settings.lease_ttl)
    membership.start()
    return Seat(settings, membership, access, own_job)


@contextmanager
def take_seat(folder: Path | None) -> Iterator[Seat]:
    if on_cluster is None:
        with _own_job(folder) as seat:
            yield seat
        return
    if on_cluster.taken:
        raise ShoalError(
            "A job is one fit() or one batches() loop, and this script has started a second. On a "
            "cluster, run each as a job of its own; plain `python` can run several in turn."
        )
    on_cluster.taken = True
    yield on_cluster


@contextmanager
def _own_job(folder: Path | None) -> Iterator[Seat]:
    settings = Settings.load()
    logs.configure(TRAINER, settings, unless_configured=True)
    with Launcher(replace(settings, dir=folder or settings.dir), script=None) as launcher:

        def check() -> None:
            if launcher.failure:
                raise JobFailedError(launcher.failure)

        threading.Thread(target=launcher.supervise, name="shoal-launcher", daemon=True).start()
        seat = join(launcher.settings, own_job=True)
        seat.check = check
        try:
            yield seat
        finally:
            seat.membership.close()
