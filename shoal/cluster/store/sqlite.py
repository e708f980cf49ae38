"""The store in a SQLite file, for the processes of one host."""

import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.cluster.store.interface import Entry, Snapshot, StoreError

# SQLite cannot tell one process of another's write, so a watch looks: often just after a change,
# when more tend to follow, and seldom while the job simply runs.
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.005, 0.15
_LOG_PAGES, _RESERVED_BYTES = 100, 1 << 20
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS entries"
    " (key TEXT PRIMARY KEY, value BLOB, revision INTEGER, lease INTEGER)",
    "CREATE TABLE IF NOT EXISTS leases (id INTEGER PRIMARY KEY, ttl REAL, renewed REAL)",
    "CREATE TABLE IF NOT EXISTS clock AS SELECT 1 AS revision",
)
# The monotonic clock is common to a host's processes. A renewal in the future predates a reboot.
_ENDED = "SELECT id FROM leases WHERE abs(? - renewed) > ttl"


class SqliteStore:
    def __init__(self, path: Path, timeout: float) -> None:
        self._path, self._timeout = path, timeout
        self._db: sqlite3.Connection | None = None
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def read(self) -> Snapshot:
        with self._transaction(writes=False) as db:
            rows = db.execute("SELECT key, value, revision, lease FROM entries")
            entries = {key: Entry(*rest) for key, *rest in rows}
            return Snapshot(_revision(db), entries)

    def write(
        self, key: str, value: bytes | None, *, lease: int = 0, expect: Mapping[str, int] = {}
    ) -> int | None:
        with self._transaction() as db:
            revisions = dict(db.execute("SELECT key, revision FROM entries"))
            if any(revisions.get(other, 0) != wanted for other, wanted in expect.items()):
                return None
            if lease and not db.execute("SELECT 1 FROM leases WHERE id = ?", (lease,)).fetchone():
                return None
            revision = _advance(db)
            if value is None:
                db.execute("DELETE FROM entries WHERE key = ?", (key,))
            else:
                db.execute("REPLACE INTO entries VALUES (?,?,?,?)", (key, value, revision, lease))
            return revision

    def wait(self, revision: int, timeout: float) -> None:
        deadline, pause = time.monotonic() + timeout, _FIRST_POLL_SECONDS
        while (now := time.monotonic()) < deadline:
            with self._connection() as db:
                if _revision(db) != revision or db.execute(_ENDED, (now,)).fetchall():
                    return
            if self._closed.wait(pause):
                return
            pause = min(1.3 * pause, _LAST_POLL_SECONDS)

    def grant(self, ttl: float) -> int:
        lease = secrets.randbits(62) + 1
        with self._transaction() as db:
            db.execute("INSERT INTO leases VALUES (?,?,?)", (lease, ttl, time.monotonic()))
        return lease

    def renew(self, lease: int) -> bool:
        with self._transaction() as db:
            update = "UPDATE leases SET renewed = ? WHERE id = ?"
            return db.execute(update, (time.monotonic(), lease)).rowcount > 0

    def revoke(self, lease: int) -> None:
        with self._transaction() as db:
            _end_lease(db, lease)

    def resume_leases(self) -> None:
        """Give each its full time anew, as etcd does after an outage: nobody could renew it."""
        with self._connection() as db:
            db.execute("UPDATE leases SET renewed = ?", (time.monotonic(),))

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            if self._db:
                self._db.close()

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            if self._closed.is_set():
                raise StoreError("the store is closed")
            try:
                self._db = self._db or self._open()
                yield self._db
            except sqlite3.Error as error:
                raise StoreError(f"cannot use {str(self._path)!r} ({error})") from None

    @contextmanager
    def _transaction(self, *, writes: bool = True) -> Iterator[sqlite3.Connection]:
        with self._connection() as db, db:
            # A process that is paused with the write lock holds up all others, so take it seldom.
            writes = writes or bool(db.execute(_ENDED, (time.monotonic(),)).fetchall())
            db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            for (lease,) in db.execute(_ENDED, (time.monotonic(),)).fetchall() if writes else ():
                _end_lease(db, lease)
            yield db

    def _open(self) -> sqlite3.Connection:
        db = sqlite3.connect(
            self._path, timeout=self._timeout, isolation_level=None, check_same_thread=False
        )
        db.execute("PRAGMA journal_mode = WAL")
        # A loss of power may cost the last writes, which the checkpoints make good.
        db.execute("PRAGMA synchronous = NORMAL")
        for statement in _SCHEMA:
            db.execute(statement)
        db.execute(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}")
        # The log is reused and never shrinks. Growing it now lets leases outlast a full disk.
        with suppress(sqlite3.OperationalError, OSError), db:
            if Path(f"{self._path}-wal").stat().st_size < _RESERVED_BYTES:
                db.execute("BEGIN IMMEDIATE")
                db.execute(f"CREATE TABLE room AS SELECT randomblob({_RESERVED_BYTES})")
                db.execute("DROP TABLE room")
        return db


def _revision(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT revision FROM clock").fetchall()[0][0])


def _advance(db: sqlite3.Connection) -> int:
    db.execute("UPDATE clock SET revision = revision + 1")
    return _revision(db)


def _end_lease(db: sqlite3.Connection, lease: int) -> None:
    db.execute("DELETE FROM leases WHERE id = ?", (lease,))
    if db.execute("DELETE FROM entries WHERE lease = ?", (lease,)).rowcount:
        _advance(db)
