"""Exceptions from the user's code, as text for other processes."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from shoal.errors import ShoalError, StorageError
from shoal.proto import master_pb2

Kind: TypeAlias = "master_pb2.Failure.Kind.ValueType"
RAISED, FINAL = master_pb2.Failure.RAISED, master_pb2.Failure.FINAL
STORAGE, NOT_FINITE = master_pb2.Failure.STORAGE, master_pb2.Failure.NOT_FINITE

_OURS = (str(Path(__file__).parent.parent) + "/", "<frozen runpy>", contextlib.__file__)
_MOST_SUMMARY_CHARACTERS = 300


class NonFiniteError(Exception):
    """Its argument says which tensor."""


class Failure(Exception):
    """What the master is told of an exception."""

    def __init__(self, headline: str, error: BaseException, kind: Kind) -> None:
        super().__init__(headline)
        self.headline, self.error, self.kind = headline, error, kind

    @property
    def report(self) -> str:
        if isinstance(self.error, ShoalError):
            return self.headline
        return f"{self.headline}\n{users_traceback(self.error)}"


@contextlib.contextmanager
def blamed(what: str) -> Iterator[None]:
    """Turn an exception into a Failure, which is final unless Shoal's storage is at fault."""
    try:
        yield
    except Failure:
        raise
    except ShoalError as error:
        raise Failure(str(error), error, kind_of(error)) from None
    except Exception as error:
        raise Failure(f"{what} raised {summary(error).rstrip('.')}.", error, FINAL) from None


def kind_of(error: ShoalError) -> Kind:
    return STORAGE if isinstance(error, StorageError) else FINAL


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
