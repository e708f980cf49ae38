"""Where a trainer finds its job: `shoal trainer` has joined one, or else it launches its own."""

import inspect
import os
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

from shoal.cluster.view import TRAINER
from shoal.errors import ShoalError
from shoal.launch.local import Launcher
from shoal.process import logs
from shoal.process.settings import Settings
from shoal.trainer import private_apis
from shoal.trainer.client.handle import JobHandle


@dataclass
class Script:
    """A script that `shoal trainer` runs."""

    handle: JobHandle
    has_begun: bool = False  # its one stage
    # Set when the user's own loop is left with a batch in hand, to report the exception that did it.
    report_crash: Callable[[BaseException], None] | None = None


script: Script | None = None
open_loops: WeakSet[Generator[Any, None, None]] = WeakSet()


def close_loops() -> None:
    """Leave the job of an iterator that the script has kept in a variable."""
    for loop in list(open_loops):
        if inspect.getgeneratorstate(loop) != inspect.GEN_RUNNING:
            loop.close()


private_apis.before_threads_end(close_loops)
os.register_at_fork(after_in_child=open_loops.clear)


@contextmanager
def join_job(folder: Path | None) -> Iterator[JobHandle]:
    if script is None:
        settings = Settings.load()
        logs.configure(TRAINER, settings, unless_configured=True)
        with Launcher(replace(settings, dir=folder or settings.dir), script=None) as launcher:
            threading.Thread(target=launcher.supervise, name="shoal-launcher", daemon=True).start()
            handle = JobHandle(launcher.settings, launcher)
            with closing(handle.membership):
                yield handle
    elif script.has_begun:
        raise ShoalError(
            "A job is one fit() or one batches() loop, and this script has started a second. On a "
            "cluster, run each as a job of its own; plain `python` can run several in turn."
        )
    else:
        script.has_begun = True
        yield script.handle
