"""Where a trainer finds its job: `shoal trainer` has joined one, or else it launches its own."""

import inspect
import os
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakSet

from shoal.checkpoint.fits import final_checkpoint
from shoal.cluster.view import TRAINER
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.launch.local import Launcher
from shoal.process import logs
from shoal.process.settings import Settings
from shoal.proto.master_pb2 import JoinRequest
from shoal.trainer import private_apis
from shoal.trainer.client.fits import Fits
from shoal.trainer.client.handle import JobHandle


class LeftFit(NamedTuple):
    """A fit whose loop the script has left before its end."""

    in_batch: bool  # so an exception may have done it
    report: Callable[[BaseException], None]  # tells its master of an exception


@dataclass
class Script:
    """A script that `shoal trainer` runs."""

    handle: JobHandle
    fits: Fits = field(default_factory=Fits)
    has_begun: bool = False  # a fit
    unfinished: JoinRequest | None = None  # a fit that it is in, or has left before its end
    left: LeftFit | None = None


script: Script | None = None
_fits_by_folder: dict[Location, Fits] = {}  # of jobs that this process has launched
open_loops: WeakSet[Generator[Any, None, None]] = WeakSet()


def close_loops() -> None:
    """Leave the job of an iterator that the script has kept in a variable."""
    for loop in list(open_loops):
        if inspect.getgeneratorstate(loop) != inspect.GEN_RUNNING:
            loop.close()


private_apis.before_threads_end(close_loops)
os.register_at_fork(after_in_child=open_loops.clear)


@contextmanager
def join_job(folder: Location | None) -> Iterator[tuple[JobHandle, Fits]]:
    """Yield the job, and the fits that this process has made of it."""
    if script is None:
        settings = Settings.load()
        logs.configure(TRAINER, settings, unless_configured=True)
        folder = folder or settings.dir
        alone = replace(settings, dir=folder, nodes=None, node_rank=None, head=None, ray=None)
        with Launcher(alone, script=None) as launcher:
            threading.Thread(target=launcher.supervise, name="shoal-launcher", daemon=True).start()
            handle = JobHandle(launcher.settings, launcher)
            with closing(handle.membership):
                yield handle, _fits_in(folder) if folder else Fits()
    elif script.unfinished:
        error = ShoalError(
            "A trainer has left the job, by `break` or an exception, so it cannot begin another "
            "fit() or batches(). To end one early in all trainers, set trainer.should_stop = True."
        )
        if left := script.left:  # or each replacement would train on, a little past the `break`
            script.left = None
            left.report(error)
        raise error
    else:
        script.has_begun = True
        yield script.handle, script.fits


def _fits_in(folder: Location) -> Fits:
    fits = _fits_by_folder.get(folder)
    if not fits or (fits.last and not final_checkpoint(fits.last).exists()):  # emptied since
        fits = _fits_by_folder[folder] = Fits()
    return fits
