"""Where Shoal's log lines go, and in what form."""

import json
import logging
import os
import re
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime

from shoal.process.settings import Settings

log = logging.getLogger("shoal")

_REPEAT_SECONDS = 30.0
_CHANGE_SECONDS = 3.0
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def plain(text: str) -> str:
    """Users' text can neither steer a terminal nor, since it is indented, pass for another line."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text).replace("\n", "\n    ")


class _Stderr(logging.Handler):
    """Looks stderr up for each line, since a progress bar or a notebook may have replaced it."""

    def __init__(self, role: str, settings: Settings) -> None:
        super().__init__()
        self._role, self._job, self.json = role, settings.job, settings.log_format == "json"

    def emit(self, record: logging.LogRecord) -> None:
        message, created = self.format(record), datetime.fromtimestamp(record.created, UTC)
        if self.json:
            when, level = created.isoformat(timespec="milliseconds"), record.levelname.lower()
            who = {"job": self._job, "role": self._role, "pid": os.getpid()}
            _write(json.dumps({"time": when, "level": level, **who, "message": message}))
        else:
            _write(f"{created.astimezone():%X} {self._role}[{os.getpid()}]: {plain(message)}")


class Notice:
    """Logs a condition once it has lasted, and then again now and then."""

    def __init__(self, level: int, after: float) -> None:
        self._level, self._after = level, after
        self._text, self._due = "", 0.0

    def show(self, text: str) -> None:
        """Say what holds now. An empty text ends the condition."""
        now = time.monotonic()
        if text != self._text:
            # Trouble whose wording keeps changing has lasted all the same.
            self._due = min(self._due, now + _CHANGE_SECONDS) if self._text else now + self._after
            self._text = text
        if text and now >= self._due:
            self._due = now + _REPEAT_SECONDS
            log.log(self._level, "%s", text)


def configure(role: str, settings: Settings, *, unless_configured: bool = False) -> None:
    if unless_configured and log.hasHandlers():
        return
    log.handlers[:] = [_Stderr(role, settings)]
    log.setLevel((settings.log_level or "info").upper())
    log.propagate = False


def is_json() -> bool:
    return any(isinstance(handler, _Stderr) and handler.json for handler in log.handlers)


def show(text: str, level: int = logging.ERROR) -> None:
    """Write text as it is, unless a program reads the log."""
    if is_json():
        log.log(level, "%s", text)
    else:
        _write(text)


def _write(text: str) -> None:
    with suppress(OSError, ValueError):  # a closed pipe must not end the job
        sys.stderr.write(text + "\n")
        sys.stderr.flush()
