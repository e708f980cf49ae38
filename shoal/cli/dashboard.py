"""The command that serves a job's page."""

import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from shoal.cli.options import needing_extra
from shoal.process.exits import FINISHED
from shoal.process.logs import log
from shoal.process.settings import Settings


def dashboard(settings: Settings) -> int:
    """Serve a page that shows how a job is doing, or how it went."""
    with _serving(settings, must_exist=True) as url:
        print(f"The job's page is at {url}", flush=True)
        signal.pause()
    return FINISHED


@contextmanager
def dashboard_beside(settings: Settings) -> Iterator[None]:
    """For `shoal run`, whose --listen is that of its master and shards."""
    with _serving(replace(settings, listen=None, advertise=None), must_exist=False) as url:
        log.info("the job's page is at %s", url)
        yield


def _serving(settings: Settings, *, must_exist: bool) -> AbstractContextManager[str]:
    with needing_extra("dashboard"):
        from shoal.dashboard.figures import Figures
        from shoal.dashboard.server import serving

    figures = Figures(settings)
    if must_exist:
        figures.check()
    return serving(figures, settings)
