"""One contract, for all three stores."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from shoal.cluster.head import serve_store
from shoal.cluster.net.access import Access
from shoal.cluster.store.etcd import EtcdStore
from shoal.cluster.store.head import HeadStore
from shoal.cluster.store.interface import CredentialsError, StoreError
from shoal.cluster.store.sqlite import SqliteStore
from shoal.process.settings import Settings
from tests.support.certificates import Authority
from tests.support.etcd import free_port
from tests.support.links import Relay
from tests.support.waiting import wait_until

FOREVER = 1000  # longer than the test's own time-out


@pytest.fixture(params=["etcd", "sqlite", "head"])
def connect(request, tmp_path):
    """Each call gives another client of the same store."""
    job, opened, cleanup = secrets.token_hex(4), [], ExitStack()
    if request.param == "head":
        files = {f"tls_{part}": path for part, path in Authority(tmp_path).issue().items()}
        settings = Settings(head="127.0.0.1:0", token="secret", **files)
        address = cleanup.enter_context(serve_store(SqliteStore(tmp_path / "store", 30), settings))

    def make():
        if request.param == "etcd":
            opened.append(request.getfixturevalue("etcd").store(job))
        elif request.param == "head":
            opened.append(HeadStore(lambda: address, Access(settings), timeout=30))
        else:
            opened.append(SqliteStore(tmp_path / "store", timeout=30))
        return opened[-1]

    yield make
    for store in opened:
        store.close()
    cleanup.close()


def test_a_write_compares_revisions(connect):
    store = connect()
    first = store.write("a", b"1", expect={"a": 0})
    assert store.write("a", b"2", expect={"a": 0}) is None
    assert store.write("b", b"2", expect={"a": first, "c": first}) is None
    second = store.write("a", b"3", expect={"a": first, "b": 0})
    snapshot = connect().read()
    assert snapshot.entries == {"a": (b"3", second, 0)}
    assert snapshot.revision >= second > first
    assert store.write("a", None) > second
    assert store.read().entries == {}


def test_one_of_many_contenders_wins(connect):
    with ThreadPoolExecutor(8) as pool:
        stores = [connect() for _ in range(8)]
        outcomes = list(pool.map(lambda s: s.write("key", b"mine", expect={"key": 0}), stores))
    assert sum(outcome is not None for outcome in outcomes) == 1


def test_keys_end_with_their_lease(connect):
    store = connect()
    short, long = store.grant(1), store.grant(FOREVER)
    store.write("long", b"", lease=long)
    revision = store.write("short", b"", lease=short)
    while "short" in store.read().entries:
        store.wait(revision, FOREVER)
    assert list(store.read().entries) == ["long"]
    assert (store.renew(short), store.renew(long)) == (False, True)
    assert store.write("short", b"", lease=short) is None
    store.revoke(long)
    store.revoke(long)
    assert store.read().entries == {}


def test_a_wait_ends_with_a_change_or_a_close(connect):
    store, other = connect(), connect()
    with ThreadPoolExecutor(1) as pool:
        revision = store.read().revision
        waiting = pool.submit(store.wait, revision, FOREVER)
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        other.write("a", b"")
        waiting.result()
        store.wait(revision, FOREVER)  # a change that has already happened
        waiting = pool.submit(store.wait, store.read().revision, FOREVER)
        store.close()
        wait_until(waiting.done, "the wait to end")
    with pytest.raises(StoreError):
        store.read()


def test_a_head_serves_nobody_without_its_token_certificate_and_address(tmp_path):
    def tls(authority):
        return {f"tls_{part}": path for part, path in authority.issue().items()}

    ours, own = tls(Authority(tmp_path)), SqliteStore(tmp_path / "store", 30)
    with serve_store(own, Settings(head="127.0.0.1:0", token="secret", **ours)) as address:
        alias = address.replace("127.0.0.1", "localhost")
        for called, settings, kind, message in [
            (address, Settings(**ours), CredentialsError, "has another token"),
            (address, Settings(token="other", **ours), CredentialsError, "has another token"),
            (alias, Settings(token="secret", **ours), CredentialsError, "the same --head"),
            (address, Settings(token="secret"), StoreError, "if only it has --tls"),
            (address, Settings(**tls(Authority(tmp_path))), CredentialsError, "certificate"),
        ]:
            store = HeadStore(called.strip, Access(settings), timeout=30)
            with closing(store), pytest.raises(kind, match=message):
                store.write("key", b"")
        assert own.read().entries == {}


def test_sqlite_needs_no_more_disk_once_it_is_open(tmp_path):
    def sizes():
        return {path.name: path.stat().st_size for path in tmp_path.iterdir()}

    with closing(SqliteStore(tmp_path / "store", timeout=30)) as store:
        lease, before = store.grant(FOREVER), sizes()
        for number in range(1000):
            store.renew(lease)
            store.write(f"key {number % 20}", bytes(500), lease=lease)
        assert sizes() == before


def test_a_wait_from_a_compacted_revision_returns(new_etcd):
    etcd = new_etcd().start()
    with closing(etcd.store("a")) as store, closing(etcd.store("b")) as other:
        revision = store.read().revision
        for value in (b"1", b"2", b"3"):
            other.write("key", value)
        etcd.compact()
        store.wait(revision, FOREVER)
        assert store.read().entries == {}


def test_etcd_is_reached_through_any_endpoint(etcd):
    dead = f"127.0.0.1:{free_port()}"
    with closing(EtcdStore([dead, *etcd.endpoints], "job", timeout=5)) as store:
        assert store.read().revision > 0
    with (
        closing(EtcdStore([dead], "job", timeout=5)) as store,
        pytest.raises(StoreError, match=dead),
    ):
        store.read()


def test_a_silent_connection_to_the_only_endpoint_is_replaced(etcd):
    with closing(Relay(int(etcd.endpoints[0].rpartition(":")[2]))) as balancer:
        store = EtcdStore([balancer.address], "silent", 1)
        lease = store.grant(60)
        balancer.freeze()
        with pytest.raises(StoreError, match="no answer in time"):
            store.renew(lease)
        assert store.renew(lease)
        store.close()
