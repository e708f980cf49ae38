"""What a job's folder must be."""

import errno
import fcntl
import json
import os
from pathlib import Path

import pytest

from shoal import ShoalError
from shoal.files import replacing
from shoal.job.folder import claim_folder, prepare_folder
from shoal.job.stores import find_store, note_store, open_store
from shoal.process.settings import Settings
from tests.support.small import adding, numbers


@pytest.mark.parametrize("url", ["s3://bucket/job", Path("gs://bucket/job")])
def test_a_url_is_never_taken_for_a_local_path(url):
    for use in (
        lambda: Settings.load({"dir": url}),
        lambda: adding(dir=url),
        lambda: adding().fit(numbers(), max_epochs=1, ckpt_path=url),
    ):
        with pytest.raises(ShoalError, match="is a URL"):
            use()
    assert os.listdir() == ["numbers.txt"]


def test_the_store_of_a_job_that_runs_on_another_machine_is_left_alone(tmp_path):
    settings, where = Settings(dir=tmp_path), tmp_path / "job.json"
    open_store(settings).read()
    note_store(tmp_path, settings)
    with claim_folder(tmp_path, "launcher", "theirs"):
        find_store(settings).close()
        where.write_text(json.dumps(json.loads(where.read_text()) | {"host": "far", "boot": "1"}))
        with pytest.raises(ShoalError, match="is running on 'far'"):
            find_store(settings)
    find_store(settings).close()  # it has ended, or this machine has been restarted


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
