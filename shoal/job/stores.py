"""Finds and opens the store of a job: etcd, a SQLite file in its folder, or a head that serves that."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from shoal.cluster.net import addresses
from shoal.cluster.net.access import Access
from shoal.cluster.net.tls import Certificates
from shoal.cluster.store.etcd import EtcdStore
from shoal.cluster.store.head import HeadStore
from shoal.cluster.store.interface import CredentialsError, Store, StoreError
from shoal.cluster.store.sqlite import SqliteStore
from shoal.errors import ShoalError, as_storage_error
from shoal.files import Location, local_side, replacing
from shoal.job.claims import has_nodes, other_machine_using
from shoal.job.folder import prepare_local_side
from shoal.process.settings import ANYWHERE, HTTPS, Settings

_STORE_FILE = "store.sqlite"
_WHERE_FILE = "job.json"
_HEAD_FILE = ".shoal-head"


def note_store(job_dir: Location, settings: Settings, job_id: str) -> None:
    """Let commands that are given only --dir find the job's store."""
    where = {"etcd": settings.etcd, "job": settings.job, "id": job_id}
    if noted_store(job_dir) != where:
        with replacing(job_dir / _WHERE_FILE) as file:
            file.write(json.dumps(where).encode())


def noted_store(job_dir: Location) -> dict[str, Any]:
    with as_storage_error("the job's folder"), suppress(FileNotFoundError, NotADirectoryError):
        return dict(json.loads((job_dir / _WHERE_FILE).read_bytes()))
    return {}


def note_head(job_dir: Location, address: str) -> None:
    """For the commands, and for nodes that were given no --head."""
    with as_storage_error("the job's folder"), replacing(job_dir / _HEAD_FILE) as file:
        file.write(address.encode())


def noted_head(job_dir: Location) -> str:
    with suppress(OSError):
        return (job_dir / _HEAD_FILE).read_bytes().decode()
    return ""


def find_store(settings: Settings) -> Store:
    """The store of a job that must exist already."""
    if (folder := settings.dir) and not settings.etcd:
        if where := noted_store(folder):
            settings = replace(settings, etcd=where["etcd"], job=where["job"])
        if not settings.etcd and not (local_side(folder) / _STORE_FILE).exists():
            if head := noted_head(folder):  # of a job in a bucket
                return open_store(replace(settings, head=head))
            elsewhere = " that this machine can reach without etcd" * bool(where)
            raise ShoalError(f"{str(folder)!r} holds no job{elsewhere}. Check --dir.")
    return open_store(replace(settings, head=None))


def open_store(settings: Settings) -> Store:
    if settings.etcd and settings.job:
        return _tried(_open_etcd(settings, settings.etcd.split(","), settings.job))
    if settings.dir and not settings.etcd:
        folder = prepare_local_side(settings.dir)
        if settings.head or has_nodes(folder):
            locate = partial(_head_address, settings.dir, settings.head or ANYWHERE)
            return _tried(HeadStore(locate, Access(settings), _timeout(settings)))
        # By another machine's clock every lease has ended, and SQLite's locks do not reach there.
        if host := other_machine_using(folder):
            raise ShoalError(
                f"The job in {str(settings.dir)!r} is running on {host!r}, and only that host can "
                "reach it. Run this there, or start the job with --head or --etcd."
            )
        return open_own_store(settings)
    raise ShoalError("Name the job: pass --dir DIR, or --etcd URL and --job NAME.")


def open_own_store(settings: Settings) -> SqliteStore:
    assert settings.dir
    return SqliteStore(local_side(settings.dir) / _STORE_FILE, _timeout(settings))


def _timeout(settings: Settings) -> float:
    """Short enough to try another endpoint within one lease."""
    return min(5.0, max(1.0, settings.lease_ttl / 4))


def is_exact(head: str) -> bool:
    """Or else it leaves the host or the port to the head, which notes them in the job's folder."""
    host, port = addresses.split(head)
    return bool(port) and not addresses.is_wildcard(host)


def _head_address(job_dir: Location, given: str) -> str:
    if address := given if is_exact(given) else noted_head(job_dir):
        return address
    raise StoreError(
        f"no head has left its address in {str(job_dir)!r}. Node 0 has not started, or this node "
        "does not see the same folder"
    )


def _tried(store: Store) -> Store:
    try:
        store.read()
    except CredentialsError as error:
        store.close()
        raise ShoalError(f"{error}.") from None
    except StoreError:
        pass  # it may start later than this process
    return store


def _open_etcd(settings: Settings, endpoints: list[str], job: str) -> Store:
    files, certificates = (settings.etcd_ca, settings.etcd_cert, settings.etcd_key), None
    if endpoints[0].startswith(HTTPS):
        certificates = Certificates("etcd", *files)
        certificates.check_client()
    elif any(files):
        raise ShoalError("etcd's certificates would not be used. Begin --etcd with https://.")
    if bool(settings.etcd_user) != bool(settings.etcd_password):
        raise ShoalError(
            "Give both --etcd-user and a password, in SHOAL_ETCD_PASSWORD or --etcd-password-file."
        )
    login = (settings.etcd_user, settings.etcd_password) if settings.etcd_user else None
    return EtcdStore(endpoints, job, _timeout(settings), certificates, login)
