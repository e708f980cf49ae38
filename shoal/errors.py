"""Shoal's exceptions. Each message names a cause and a remedy."""

import errno
import math
import numbers
from collections.abc import Iterator
from contextlib import contextmanager

# What a disk, a mount or a network may say for a while.
PASSING_ERRNOS = (
    *(errno.EIO, errno.ESTALE, errno.ENOSPC, errno.EDQUOT, errno.ENOTCONN, errno.ETIMEDOUT),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
)


class ShoalError(Exception):
    """Something that the user must change before the job can go on."""


class JobMismatchError(ShoalError):
    """The model, optimizer or data differ from those of the job."""


class DismissedError(JobMismatchError):
    """The job goes on without this trainer, and another may take its place."""


class FolderTakenError(ShoalError):
    """Another job, or another head, has a claim on the folder."""


class StorageError(ShoalError, OSError):
    """A file or folder cannot be used now. That may pass, so a job waits for it."""


class JobFailedError(ShoalError):
    """The job ended without finishing."""


@contextmanager
def as_storage_error(what: str) -> Iterator[None]:
    """Tell an OSError of Shoal's own reading from one that the user's code raises."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot read {what}: {error}") from None


def whole_number(name: str, value: object, least: int, most: int = 2**31 - 1) -> int:
    """Return an argument as an int, or refuse it by name."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number <= most:
            return number
    raise ShoalError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")


def real_number(name: str, value: object, least: float, most: float = math.inf) -> float:
    """Return an argument as a finite float, or refuse it by name."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if least <= number <= most and math.isfinite(number):
            return number
    span = f"from {least} to {most}" if math.isfinite(most) else f"of {least} or more"
    raise ShoalError(f"{name} must be a number {span}, not {value!r}.")
