"""Waiting for storage that fails for a while, as a mount or a server may. Pure."""

from shoal.errors import ShoalError

_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.25, 30.0


class Outage:
    """It lasts from the first error until `end`."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._since: float | None = None

    def pause(self, now: float) -> float:
        """How long to wait after an error. It grows with the time that has passed."""
        return min(_MOST_PAUSE_SECONDS, max(_LEAST_PAUSE_SECONDS, self._age(now) / 2))

    def check(self, error: object, now: float) -> None:
        """Raises ShoalError once it has lasted too long."""
        if self._age(now) >= self._timeout:
            raise ShoalError(
                f"The storage has been failing for {self._timeout:g} s, which is the "
                f"--storage-timeout. {error}"
            )

    def end(self) -> None:
        self._since = None

    def _age(self, now: float) -> float:
        self._since = now if self._since is None else self._since
        return now - self._since


def waiting_for_storage(error: object) -> str:
    return "the storage: " + str(error).partition("\n")[0]
