"""Finds and opens the store of a job: etcd, or a SQLite file in its folder."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shoal.cluster.net.tls import Certificates
from shoal.cluster.store.etcd import CredentialsError, EtcdStore
from shoal.cluster.store.interface import Store, StoreError
from shoal.cluster.store.sqlite import SqliteStore
from shoal.errors import ShoalError, as_storage_error
from shoal.files import Location, local_side, replacing
from shoal.job.claims import other_machine_using
from shoal.job.folder import prepare_local_side
from shoal.process.settings import HTTPS, Settings

_STORE_FILE = "store.sqlite"
_WHERE_FILE = "job.json"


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


def find_store(settings: Settings) -> Store:
    """The store of a job that must exist already."""
    if (folder := settings.dir) and not settings.etcd:
        if where := noted_store(folder):
            settings = replace(settings, etcd=where["etcd"], job=where["job"])
        if not settings.etcd and not (local_side(folder) / _STORE_FILE).exists():
            elsewhere = " that this machine can reach without etcd" * bool(where)
            raise ShoalError(f"{str(folder)!r} holds no job{elsewhere}. Check --dir.")
    return open_store(settings)


def open_store(settings: Settings) -> Store:
    # Short enough to try another endpoint within one lease.
    timeout = min(5.0, max(1.0, settings.lease_ttl / 4))
    if settings.etcd and settings.job:
        return _open_etcd(settings, settings.etcd.split(","), settings.job, timeout)
    if settings.dir and not settings.etcd:
        folder = prepare_local_side(settings.dir)
        # By another machine's clock every lease has ended, and SQLite's locks do not reach there.
        if host := other_machine_using(folder):
            raise ShoalError(
                f"The job in {str(settings.dir)!r} is running on {host!r}, and without etcd only "
                "that host can reach it. Run this there, or start the job with --etcd."
            )
        return SqliteStore(folder / _STORE_FILE, timeout)
    raise ShoalError("Name the job: pass --etcd URL and --job NAME or, on one host, --dir DIR.")


def _open_etcd(settings: Settings, endpoints: list[str], job: str, timeout: float) -> Store:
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
    store = EtcdStore(endpoints, job, timeout, certificates, login)
    try:
        store.read()
    except CredentialsError as error:
        store.close()
        raise ShoalError(f"{error}.") from None
    except StoreError:
        pass  # it may start later than this process
    return store
