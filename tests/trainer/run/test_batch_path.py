"""What the quick paths of a batch must still get right."""

import enum
import errno
import os
import random
import re
import socket
import urllib.error

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shoal
from shoal.cluster.net.rpc import CallError
from shoal.data.permutation import derive
from shoal.data.plan import Plan
from shoal.lane.headers import decode_reply
from shoal.proto import job_pb2
from shoal.tensors.blocks import BLOCK
from shoal.trainer.batches.feed import UnreadableError, _check_is_the_records
from shoal.trainer.batches.seeds import seed_all
from shoal.trainer.client.lanes import StreamLane
from shoal.trainer.client.shard_link import ShardLink

pytestmark = pytest.mark.usefixtures("forked_roles")


def new_trainer(model):
    return shoal.Trainer(model, torch.optim.SGD(model.parameters(), 1.0))


def test_a_batch_draws_what_the_libraries_own_seeding_gives():
    def draws():
        return random.gauss(0, 1), np.random.randn(), torch.randn(()).item()

    spec = job_pb2.Spec(data=job_pb2.Data(batch_size=1), seed=5)
    seed = Plan(spec, job_pb2.Plan(records=8, task_batches=4)).seeds(epoch=7, task=1)[3]
    assert seed == derive(5, 2, 7, 1, 3)
    random.seed(seed), np.random.seed(seed >> 32), torch.manual_seed(seed)
    expected = draws()  # which leaves each generator with a second normal in hand
    seed_all(seed)
    assert draws() == expected


def test_log_takes_any_kind_of_text_and_of_number():
    names = enum.StrEnum("Names", ["member"])
    trainer = new_trainer(nn.Linear(1, 1))
    for _ in trainer.batches(DataLoader([0]), max_epochs=1):
        trainer.log(names.member, torch.tensor(True))
        trainer.log(np.str_("numpy"), np.int8(2))
        trainer.log(b"bytes", torch.tensor([3]))
        for name in (4, "\udc80"):
            with pytest.raises(shoal.ShoalError, match="text for a name"):
                trainer.log(name, 1.0)
        trainer.step()
    assert trainer.callback_metrics == {"member": 1.0, "numpy": 2.0, "bytes": 3.0}


@pytest.mark.parametrize(("size", "transport"), [(3, "auto"), (3000, "auto"), (BLOCK, "grpc")])
def test_a_gradient_that_is_not_finite_is_found_among_few_and_many(monkeypatch, size, transport):
    monkeypatch.setenv("SHOAL_TRANSPORT", transport)
    model = nn.Linear(size, 1, bias=False)
    trainer = shoal.Trainer(model, torch.optim.SGD(model.parameters(), 0.0), skip_nonfinite=True)
    values = [3e38, float("inf"), -float("inf"), float("nan"), 1.0]
    for value in trainer.batches(DataLoader(values), max_epochs=1):
        model.weight.grad = torch.full((1, size), 3e38)
        model.weight.grad[0, -1] = value
        trainer.step()
    assert ["not finite" in skip.reason for skip in trainer._fit.result.skipped] == [True] * 3


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_a_gradient_of_any_form_arrives_and_only_streams_borrow_it(monkeypatch, transport):
    monkeypatch.setenv("SHOAL_TRANSPORT", transport)
    monkeypatch.setenv("SHOAL_PSERVERS", "2")
    borrowed, exchange = [], ShardLink.exchange

    def spy(shards, request, rows=(), lent=None):
        borrowed.extend([bool(lent)] if request.push else [])
        return exchange(shards, request, rows, lent)

    monkeypatch.setattr(ShardLink, "exchange", spy)
    values = torch.arange(4.0 * BLOCK).reshape(-1, 4)
    model = nn.ParameterList([torch.zeros_like(values), values.clone()])
    model[0].grad_dtype = None
    forms = [
        (values.clone, True),
        (lambda: values.t().contiguous().t(), False),
        (lambda: values.clone().requires_grad_(), True),
        (values.double, False),
        (lambda: torch._neg_view(-values), True),
        (lambda: model[1].detach(), False),
    ]
    trainer = new_trainer(model)
    for number in trainer.batches(DataLoader(range(len(forms))), max_epochs=1):
        model[0].grad = forms[number][0]()
        trainer.step()
    assert torch.equal(model[0].detach(), -len(forms) * values)
    assert borrowed == [lends and transport != "auto" for _, lends in forms]


@pytest.mark.parametrize("mode", [{}, {"mode": "sync", "batches_per_step": 1}])
def test_a_hook_after_the_step_cannot_change_its_gradient(monkeypatch, mode):
    monkeypatch.setenv("SHOAL_TRANSPORT", "grpc")

    class Spoil(shoal.Callback):
        def on_train_batch_end(self, *_, **__):
            gradient.zero_()

    model, gradient = nn.ParameterList([torch.zeros(BLOCK)]), torch.ones(BLOCK)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    trainer = shoal.Trainer(model, optimizer, **mode)
    for _ in trainer.batches(DataLoader([0]), max_epochs=1, callbacks=Spoil()):
        model[0].grad = gradient
        trainer.step()
    assert not gradient.any()
    assert (model[0] == -1).all()


def test_a_scripts_default_time_out_leaves_the_lane_blocking(monkeypatch):
    sent, send_fds = [], socket.send_fds

    def spy(requests, data, descriptors):
        sent.append([os.get_blocking(each) for each in (requests.fileno(), descriptors[1])])
        return send_fds(requests, data, descriptors)

    monkeypatch.setattr(socket, "send_fds", spy)
    socket.setdefaulttimeout(60)
    try:
        trainer = new_trainer(nn.Linear(1, 1))
        for _ in trainer.batches(DataLoader([0]), max_epochs=1):
            trainer.step()
    finally:
        socket.setdefaulttimeout(None)
    assert sent == [[True, True]]


def test_a_shard_of_another_release_is_named(monkeypatch):
    def receive_protobuf(lane, codec):
        monkeypatch.setattr(StreamLane, "receive", receive)
        return decode_reply(job_pb2.Mean(sum=1).SerializeToString())

    def connect_and_note(shards, job):
        try:
            return connect(shards, job)
        except CallError as error:
            troubles.append(str(error))
            raise

    troubles, receive, connect = [], StreamLane.receive, ShardLink.connect
    monkeypatch.setenv("SHOAL_TRANSPORT", "grpc")
    monkeypatch.setattr(StreamLane, "receive", receive_protobuf)
    monkeypatch.setattr(ShardLink, "connect", connect_and_note)
    trainer = new_trainer(nn.Linear(1, 1))
    for _ in trainer.batches(DataLoader([0]), max_epochs=1):
        trainer.step()
    assert re.search("pserver.* same release", troubles[0])


def test_errors_of_the_machine_are_told_from_those_of_a_record():
    wrapped = urllib.error.URLError("no such host")
    wrapped.__context__ = socket.gaierror(socket.EAI_AGAIN, "try again")
    with pytest.raises(RuntimeError) as too_large:
        torch.empty(2**60, dtype=torch.uint8)
    for error in (wrapped, *(OSError(n, "") for n in (errno.ENOSPC, errno.EIO))):
        with pytest.raises(UnreadableError):
            _check_is_the_records(error, None)
    with pytest.raises(RuntimeError, match="alloc"):
        _check_is_the_records(too_large.value, None)
    _check_is_the_records(wrapped, wrapped.__context__)
    circular = ValueError()
    circular.__cause__ = circular
    for error in (circular, FileNotFoundError(errno.ENOENT, ""), RuntimeError("shapes differ")):
        _check_is_the_records(error, None)
