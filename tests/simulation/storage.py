"""A job's folder that fails, or is away, for a while."""

import errno
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

from shoal.checkpoint.folders import CHECKPOINTS
from shoal.urls import Url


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
        # An empty folder, as a deposed master may make, is covered when the mount is back.
        if self._hidden and any(self._hidden.glob("*")):  # a job that had never run has begun anew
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


class Bucket:
    """An object store, with no lock, link or rename. It stands in for an fsspec file system too."""

    dir = Url("simulated://bucket", ("job",))

    def __init__(self, scheduler, on_call):
        self._scheduler, self._on_call = scheduler, on_call
        self._objects, self._checking = {}, False
        self.trouble = None  # only "fails"

    def begin(self, trouble, seconds):
        if self.trouble or trouble != "fails":
            return False
        self.trouble = trouble
        self._scheduler.at(seconds, self.end)
        return True

    def end(self):
        self.trouble = None

    use = Storage.use

    @contextmanager
    def seen(self):
        before, self._checking = self._checking, True
        try:
            yield
        finally:
            self._checking = before

    def cat_file(self, key):
        self._call()
        return self._get(key)

    def pipe_file(self, key, data, mode="overwrite"):
        self._call()
        if mode == "create" and key in self._objects:
            raise FileExistsError(key)
        self._objects[key] = data
        self._call()  # its answer may be lost

    def put_file(self, path, key):
        self.pipe_file(key, Path(path).read_bytes())

    def get_file(self, key, path):
        Path(path).write_bytes(self.cat_file(key))

    def cp_file(self, source, key):
        self._objects[key] = self.cat_file(source)

    def rm_file(self, key):
        self._call()
        self._objects.pop(key, None)

    def ls(self, key, detail):
        self._call()
        return self._under(key)

    def info(self, key):
        self._call()
        if key in self._objects or not self._under(key):
            return {"type": "file", "size": len(self._objects[key])}
        return {"type": "directory"}

    def cat_ranges(self, keys, starts, stops):
        return [self.cat_file(key)[a:b] for key, a, b in zip(keys, starts, stops, strict=True)]

    def invalidate_cache(self, key):
        pass

    def _call(self):
        if not self._checking:
            self._on_call()

    def _get(self, key):
        if key not in self._objects:
            raise FileNotFoundError(key)
        return self._objects[key]

    def _under(self, key):
        inside = (name[len(key) + 1 :] for name in self._objects if name.startswith(f"{key}/"))
        if not (found := sorted({f"{key}/{name.partition('/')[0]}" for name in inside})):
            raise FileNotFoundError(key)
        return found
