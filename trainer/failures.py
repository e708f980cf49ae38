"""Exceptions from the user's code, as text for other processes."""

import traceback
from pathlib import Path

_OURS = (str(Path(__file__).parent.parent) + "/", "<frozen runpy>")
_MOST_SUMMARY_CHARACTERS = 300


def summary(error: BaseException) -> str:
    """One short line."""
    line = " ".join(f"{type(error).__name__}: {error}".split())
    return line.encode(errors="backslashreplace").decode()[:_MOST_SUMMARY_CHARACTERS]


def users_traceback(error: BaseException) -> str:
    """The usual traceback, without Shoal's own frames unless there are no others."""
    report = traceback.TracebackException.from_exception(error)
    if theirs := [frame for frame in report.stack if not frame.filename.startswith(_OURS)]:
        report.stack[:] = theirs
    return "".join(report.format()).rstrip()
