"""The narrow interface to what a job's processes must agree on."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol


class StoreError(Exception):
    """The store did not answer. A write that raises this may or may not have happened."""


class CredentialsError(StoreError):
    """The store is there, but one side does not accept the other."""


class Entry(NamedTuple):
    value: bytes
    revision: int  # of its last write
    lease: int


class Snapshot(NamedTuple):
    revision: int
    entries: Mapping[str, Entry]


class Store(Protocol):
    """One job's keys. Every change raises the store's revision."""

    def read(self) -> Snapshot: ...

    def write(
        self, key: str, value: bytes | None, *, lease: int = 0, expect: Mapping[str, int] = {}
    ) -> int | None:
        """Set a key, or delete it with None, and return the new revision.

        Does nothing and returns None if the lease has ended, or if a key in `expect` has another
        revision than given there. An absent key has revision 0.
        """

    def wait(self, revision: int, timeout: float) -> None:
        """Return when a key may have changed after `revision`, or the time is up."""

    def grant(self, ttl: float) -> int:
        """Start a lease. Its keys vanish when it goes `ttl` seconds without renewal."""

    def renew(self, lease: int) -> bool:
        """False if the lease has ended."""

    def revoke(self, lease: int) -> None: ...

    def close(self) -> None:
        """End any `wait`. Later calls raise StoreError."""
