"""A job's folder that fails, or is away, for a while."""

import errno
import os
import shutil
from contextlib import contextmanager

from shoal.checkpoint.folders import CHECKPOINTS


class Storage:
    def __init__(self, scheduler, folder):
        self._scheduler, self._away = scheduler, folder / "away"
        self.dir = folder / "job"
        self.dir.mkdir()
        self._hidden = None
        self.trouble = None  # "fails", "loses checkpoints/" or "loses the folder"

    def begin(self, trouble, seconds):
        """False if there is some trouble already, or nothing to lose."""
        lost = {"loses checkpoints/": self.dir / CHECKPOINTS, "loses the folder": self.dir}
        if self.trouble or not (self.dir / CHECKPOINTS).exists():
            return False
        self.trouble, self._hidden = trouble, lost.get(trouble)
        if self._hidden:
            self._hidden.rename(self._away)
        self._scheduler.at(seconds, self.end)
        return True

    def end(self):
        if self._hidden and self._hidden.exists():  # a job that had never run has begun anew
            shutil.rmtree(self._away)
        elif self._hidden:
            self._away.rename(self._hidden)
        self.trouble = self._hidden = None

    def use(self):
        if self.trouble == "fails":
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    @contextmanager
    def seen(self):
        """For the checks, during which no simulated time passes."""
        if not (hidden := self._hidden) or hidden.exists():
            yield
            return
        self._away.rename(hidden)
        try:
            yield
        finally:
            hidden.rename(self._away)
