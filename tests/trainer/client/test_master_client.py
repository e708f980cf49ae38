import hashlib
import sys
from collections import Counter
from pathlib import Path

import pytest

import shoal
from shoal.data.formats.recordio import write_recordio
from tests.support.processes import ROOT
from tests.support.reading import records, saved


@pytest.fixture(params=["made here", "housing"])
def files(request):
    if request.param == "housing":
        return str(request.getfixturevalue("real_data") / "formats/recordio/uci_housing_*")
    with Path("part").open("wb") as file:
        write_recordio(file, [b"%d" % number for number in range(100)])
    return str(Path("part").resolve())


def start(job, files, gates):
    for epoch in gates:
        (job.folder / f"gate-{epoch}").touch()
    job.environment |= {"SHOAL_ETCD": job.etcd.url, "SHOAL_JOB": job.name}
    script = [ROOT / "tests/scripts/client.py", job.folder, files, 30]
    return job.master(), [job.spawn("client", script, command=[sys.executable]) for _ in range(3)]


def finish(job):
    assert {process.wait() for process in job.processes} <= {0, -9}
    assert (job.status()["state"], job.status()["epoch"]) == ("finished", 30)
    return Counter(
        line for path in job.folder.glob("got.*") for line in path.read_text().splitlines()
    )


def each_once_an_epoch(files):
    digests = [hashlib.sha256(record).hexdigest() for record in records(files)]
    return Counter(f"{epoch} {digest}" for epoch in range(30) for digest in digests)


def test_three_clients_get_each_record_once_an_epoch(new_job, etcd, files):
    start(job := new_job(etcd), files, gates=[0])
    job.wait_gate(0, trainers=3)
    assert (job.status()["state"], job.status()["waiting_for"]) == ("running", None)
    job.open_gate(0)
    assert finish(job) == each_once_an_epoch(files)


def test_none_is_lost_with_a_client_killed_and_then_the_master(new_job, etcd, files):
    master, clients = start(job := new_job(etcd), files, gates=[10, 20])
    job.wait_gate(10, trainers=3)
    clients[0].kill()
    job.open_gate(10)
    job.wait_gate(20, trainers=2)
    job.wait_checkpoint()
    master.kill()
    job.master()
    job.open_gate(20)
    got, expected = finish(job), each_once_an_epoch(files)
    assert got.keys() == expected.keys()
    assert expected.total() < got.total() < 1.7 * expected.total()


def test_clients_in_one_thread_and_those_that_disagree_or_come_late(new_job):
    job = new_job(ours=True)
    master, saved_as = job.master(), saved("t.csv", "n\n" + "".join(f"{n}\n" for n in range(99)))
    clients = [shoal.MasterClient(dir=job.dir) for _ in range(3)]
    with pytest.raises(shoal.ShoalError, match="Call set_dataset"):
        clients[0].next_record()
    for client in (clients[0], *clients[:2]):
        client.set_dataset(saved_as, epochs=2, shuffle=True)
    for client in (clients[0], clients[2]):
        with pytest.raises(shoal.JobMismatchError, match="epochs is 2 in the job and 3 here"):
            client.set_dataset(saved_as, epochs=3, shuffle=True)
    clients[2].set_dataset(saved_as, epochs=2, shuffle=True)
    got = [client.next_record() for _ in range(99) for client in clients]
    assert Counter(row["n"] for row in got if row) == dict.fromkeys(range(99), 2)
    assert master.wait() == 0
    assert [(client.next_record(), client.epoch) for client in clients] == [(None, 2)] * 3
    with shoal.MasterClient(dir=job.dir) as late:
        with pytest.raises(shoal.JobMismatchError):
            late.set_dataset(saved_as)
        late.set_dataset(saved_as, epochs=2, shuffle=True)
        assert list(late) == []


def test_a_client_that_does_not_wait_can_still_take_over(new_job, etcd):
    with (job := new_job(etcd, ours=True)).folder.joinpath("part").open("wb") as file:
        write_recordio(file, [b"%d" % number for number in range(10)])
    _, others = start(job, job.folder / "part", gates=[0])
    job.wait_gate(0, trainers=3)
    with shoal.MasterClient(etcd.url, job.name, wait=False) as client:
        client.set_dataset(job.folder / "part", epochs=30)
        assert (len(list(client)), client.epoch) == (297, 29)
        for other in others:
            other.kill()
        job.wait_status("their leases to end", lambda _: len(job.pids("trainer")) == 1)
        assert (sorted(client), client.epoch) == ([b"0", b"1", b"2"], 30)


def test_the_cloud_reader_example(new_job, etcd):
    job = new_job(etcd)
    rows = "".join(" ".join(["0.5"] * 13) + f" {price}\n" for price in (10, 20, 60))
    arguments = ["data", "convert", saved(job.folder / "rows", rows), "--to", "recordio"]
    assert (
        job.spawn("convert", [*arguments, "--parts", 2, "--out", job.folder / "parts"]).wait() == 0
    )
    job.master()
    script = [ROOT / "examples/cloud_reader.py", *job.where(), "--epochs", 2, job.folder / "parts"]
    reader = job.spawn("reader", script, command=[sys.executable])
    assert reader.wait() == 0
    assert "epoch 1: 3 records, with a mean price of 30.00" in reader.output


def test_a_closed_client_refuses_a_dataset(tmp_path):
    (client := shoal.MasterClient(dir=tmp_path)).close()
    with pytest.raises(shoal.ShoalError, match="The client is closed"):
        client.set_dataset(saved(tmp_path / "rows", "1\n"))


def test_an_idle_job_does_not_rewrite_its_manifest(new_job, etcd):
    job = new_job(etcd, ours=True)
    master = job.master()
    with shoal.MasterClient(etcd.url, job.name) as client:
        client.set_dataset(job.data)
        client.next_record()
    before = list((job.dir / "checkpoints").iterdir())
    master.says("waiting for a client")  # which it does only after some rounds of saving
    assert list((job.dir / "checkpoints").iterdir()) == before
