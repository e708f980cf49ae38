"""What a job's folder must be."""

import errno
import fcntl
import os
import socket
from pathlib import Path

import pytest

from shoal import ShoalError
from shoal.files import replacing
from shoal.job.claims import claim_folder
from shoal.job.folder import prepare_folder
from shoal.job.stores import find_store, open_store
from shoal.process import machine
from shoal.process.settings import Settings
from tests.support.small import adding, numbers


@pytest.mark.parametrize("url", ["zip::s3://bucket/job", Path("gs://bucket/job")])
def test_a_url_is_never_taken_for_a_local_path(url):
    for use in (
        lambda: Settings.load({"dir": url}),
        lambda: adding(dir=url),
        lambda: adding().fit(numbers(), max_epochs=1, ckpt_path=url),
    ):
        with pytest.raises(ShoalError, match="is no plain URL"):
            use()
    assert os.listdir() == ["numbers.txt"]


def test_the_store_of_a_job_that_runs_on_another_machine_is_left_alone(tmp_path, monkeypatch):
    open_store(settings := Settings(dir=tmp_path)).read()
    with claim_folder(tmp_path, "launcher", "theirs"):
        find_store(settings).close()
        monkeypatch.setattr(machine, "_CLOCK_FILES", [Path(__file__)])
        with pytest.raises(ShoalError, match=f"is running on {socket.gethostname()!r}"):
            find_store(settings)
    with claim_folder(tmp_path, "launcher", "ours"):  # the job has moved to this machine
        find_store(settings).close()


def test_storage_without_locks_is_named(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    prepare_folder(tmp_path)
    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(ShoalError, match="has no flock"), claim_folder(tmp_path, "job", "a"):
        pass


def test_a_folder_that_cannot_be_synced_is_written_to_all_the_same(tmp_path, monkeypatch):
    def sync_only_files(descriptor):
        if os.path.isdir(descriptor):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "fsync", sync_only_files)
    with replacing(tmp_path / "file") as file:
        file.write(b"whole")
    assert (tmp_path / "file").read_bytes() == b"whole"
