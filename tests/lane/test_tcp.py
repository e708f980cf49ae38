"""Where the TCP lane listens, and what a trainer does if it cannot get there."""

import socket
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shoal
from tests.support import faults
from tests.support.etcd import free_port


def lane_of(job):
    status = job.wait_status("a lane", lambda s: any(member["lane"] for member in s["members"]))
    return next(member["lane"] for member in status["members"] if member["lane"])


@pytest.mark.parametrize("listen", ["0.0.0.0", "::"])
def test_it_listens_where_the_shard_does_on_the_port_that_is_given(new_job, listen):
    job, port = new_job(gates=[20]), free_port()
    job.master(1, "--transport", "tcp")
    job.pserver("--listen", listen, "--advertise", "127.0.0.1", "--tcp-port", port)
    job.trainer()
    assert lane_of(job) == "tcp"
    second = job.pserver("--tcp-port", port)
    assert second.wait() == 2 and "Give --tcp-port a free port" in second.output
    job.open_gate(20)
    job.finish()


@pytest.mark.parametrize("silent", [False, True], ids=["closed", "silent"])
def test_a_trainer_that_cannot_reach_it_says_so_once_and_uses_grpc(new_job, calm, silent):
    job = new_job(sync=4, gates=[20])
    with socket.socket() as elsewhere:
        elsewhere.bind(("127.0.0.1", 0))
        if silent:
            elsewhere.listen()
        job.master(2, "--transport", "tcp")
        for _ in range(2):
            job.pserver(fault=partial(faults.offer_port, elsewhere.getsockname()[1]))
        trainer = job.trainer()
        assert lane_of(job) == "grpc"
        job.open_gate(20)
        assert job.finish() == calm(4)
    assert trainer.output.count("cannot reach the TCP lane") == 1


@pytest.mark.usefixtures("forked_roles")
def test_a_large_model_goes_to_all_shards_at_once_with_the_same_bytes(monkeypatch):
    def train(transport):
        monkeypatch.setenv("SHOAL_TRANSPORT", transport)
        torch.manual_seed(0)
        model = nn.Sequential(shoal.Embedding(4), nn.Linear(4, 600), nn.Linear(600, 600))
        trainer = shoal.Trainer(
            model,
            torch.optim.Adagrad(model.parameters()),
            step_fn=lambda model, ids: model(ids).square().mean(),
            mode="sync",
            batches_per_step=2,
        )
        return trainer.fit(DataLoader(range(90), 7), max_epochs=2).model_path.read_bytes()

    monkeypatch.setenv("SHOAL_PSERVERS", "3")
    assert train("tcp") == train("auto")
