"""A model that follows a job's checkpoints."""

import copy
import os
import threading
import weakref
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from shoal.checkpoint.listing import list_checkpoints, stage_folders
from shoal.checkpoint.manifest import DamagedError, read_manifest
from shoal.checkpoint.tables.files import OpenFiles
from shoal.checkpoint.weights import Weights
from shoal.errors import ShoalError, real_number
from shoal.files import Location, given_location
from shoal.process.logs import log
from shoal.trainer.load.loading import load_saved
from shoal.trainer.load.saved import saved_in
from shoal.trainer.model.tensors import unwrapped


class _Version(NamedTuple):
    model: nn.Module  # which is never changed
    step: int
    folder: Location
    files: OpenFiles


class LiveModel:
    """Call it as the model, from any threads. It answers from the job's newest checkpoint.

    Args:
        model: One like the job's. It is copied, and the copies run in eval mode, without gradients.
        path: The job's folder, or its URL.
        poll_interval: Seconds between two looks at the folder. With None, only `refresh` looks.
    """

    def __init__(
        self, model: nn.Module, path: str | os.PathLike[str], *, poll_interval: float | None = 1.0
    ) -> None:
        if poll_interval is not None:
            poll_interval = real_number("poll_interval", poll_interval, 0.001, 1e9)
        self._model, self._dir = copy.deepcopy(unwrapped(model)).eval(), given_location(path)
        self._version: _Version | None = None
        self._refreshing, self._closed, self._trouble = threading.Lock(), threading.Event(), ""
        self.refresh()
        self._thread = threading.Thread(
            target=_follow,
            args=(weakref.ref(self), self._closed, poll_interval),
            name="shoal-live",
            daemon=True,
        )
        weakref.finalize(self, self._closed.set)
        self._thread.start()

    @property
    def step(self) -> int | None:
        """Of the checkpoint in use, or None before the first."""
        return version.step if (version := self._version) else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.with_step(*args, **kwargs)[0]

    def with_step(self, *args: Any, **kwargs: Any) -> tuple[Any, int]:
        """The model's output, and the step that gave it."""
        if not (version := self._version):
            raise ShoalError(
                f"The LiveModel has no checkpoint yet: {self._trouble}. Check the path, or wait until "
                "its step is not None."
            )
        with torch.no_grad():
            return version.model(*args, **kwargs), version.step

    def refresh(self) -> bool:
        """Look now, and return whether it has taken a new checkpoint.

        Raises ShoalError if that does not fit the model. Trouble with the files is only logged.
        """
        with self._refreshing:
            before = self._version
            try:
                self._take_newest()
            except (DamagedError, OSError) as error:
                self._note(error)
            return self._version is not before

    def close(self) -> None:
        """Stop following. It goes on answering from the step that it has."""
        self._closed.set()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take_newest(self) -> None:
        """Go back from the newest checkpoint until one opens, or is the one in use."""
        version, trouble = self._version, ShoalError(f"{str(self._dir)!r} has none")
        for stage in reversed(stage_folders(self._dir)):
            recent = [listed for listed in list_checkpoints(stage) if not listed.kept]
            for step, folder, _ in recent:
                if version and folder == version.folder:
                    return
                try:
                    self._version, self._trouble = self._load(folder, step), ""
                    return
                except DamagedError as error:
                    self._note(trouble := error)
                    if version:  # an older one could be older than that
                        return
        self._note(trouble)

    def _load(self, folder: Location, step: int) -> _Version:
        files = dict(self._version.files if self._version else {})
        weights, model = (
            Weights(folder, read_manifest(folder), files=files),
            copy.deepcopy(self._model),
        )
        load_saved(model, folder, saved_in(weights))
        return _Version(model, step, folder, files)

    def _note(self, trouble: Exception) -> None:
        if (text := str(trouble).rstrip(".")) != self._trouble:
            self._trouble = text
            state = "waits for a checkpoint" if self.step is None else f"stays at step {self.step}"
            log.warning("the LiveModel %s: %s", state, text)


def _follow(ref: "weakref.ref[LiveModel]", closed: threading.Event, interval: float | None) -> None:
    while not closed.wait(interval) and (live := ref()):
        try:
            live.refresh()
        except Exception as error:  # the next checkpoint may be of use again
            live._note(error)
        del live
