"""Where Shoal's log lines go."""

import logging
import os
import sys

log = logging.getLogger("shoal")


class _Stderr(logging.Handler):
    """Looks stderr up for each line, since a progress bar or a notebook may have replaced it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            return  # a closed pipe must not end the job


def configure(role: str, level: str | None, *, unless_configured: bool = False) -> None:
    if unless_configured and log.hasHandlers():
        return
    handler = _Stderr()
    handler.setFormatter(logging.Formatter(f"%(asctime)s {role}[{os.getpid()}]: %(message)s", "%X"))
    log.handlers[:] = [handler]
    log.setLevel((level or "info").upper())
    log.propagate = False
