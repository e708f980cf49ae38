"""The promises, with trainers that compute on a GPU."""

import copy
import signal
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError, SpearmanCorrCoef

import shoal
from shoal.trainer.model import devices
from tests.support import faults
from tests.support.gpu import needs_gpu

pytestmark = [needs_gpu, pytest.mark.usefixtures("forked_roles")]

ROWS = torch.arange(480.0).view(32, 5, 3).sin()
TARGETS = ROWS.sum((1, 2))
DATA = DataLoader(TensorDataset(ROWS, TARGETS), 8)


@pytest.mark.parametrize(
    "options",
    [{"tables": True}, {}, {"compression": "bf16"}, {"local_steps": 1}],
    ids=["tables", "average", "compression", "local steps"],
)
def test_the_same_bytes_through_the_deaths_of_a_trainer_and_a_shard(new_job, options):
    options = options | {"device": "cuda", "sync": 4, "hooks": True}
    calm = new_job(**options)
    calm.start(1, 1)
    job = new_job(**options, gates=[25])
    job.master(2)
    shards = [job.pserver(), job.pserver("--transport", "grpc")]
    assert job.trainer(fault=partial(faults.die_between_shards, 6)).wait() == -signal.SIGKILL
    job.trainer(), job.trainer()
    job.wait_gate(25, trainers=2)
    shards[0].kill()
    job.pserver()
    job.open_gate(25)
    assert job.finish() == calm.finish()
    assert (job.counts(), job.story()) == ({2}, calm.story())
    assert "cannot pin" not in job.logs()


def test_each_record_counts_once_in_async_mode_when_a_trainer_is_killed(new_job):
    job = new_job(device="cuda", tables=True, gates=[30])
    _, _, trainers = job.start(2, 2)
    job.wait_gate(30, trainers=2)
    trainers[0].kill()
    job.open_gate(30)
    job.finish()
    assert job.counts() == {2}


class Recurrent(nn.Module):
    """cuDNN keeps an LSTM's weights in one piece of memory."""

    def __init__(self, flattens):
        super().__init__()
        self.lstm, self.out, self.flattens = (
            nn.LSTM(3, 4, batch_first=True),
            nn.Linear(4, 1),
            flattens,
        )

    def forward(self, rows):
        if self.flattens:  # as scripts written for DataParallel do
            self.lstm.flatten_parameters()
        return self.out(self.lstm(rows)[0][:, -1]).squeeze(1)


def check_against_plain(flattens=False, **options):
    torch.manual_seed(0)
    ours = Recurrent(flattens)
    plain = copy.deepcopy(ours).cuda()
    metrics = {"mae": MeanAbsoluteError(), "rank": SpearmanCorrCoef()}
    optimizer = torch.optim.SGD(ours.parameters(), 0.1, momentum=0.9)
    trainer = shoal.Trainer(
        ours, optimizer, loss=mse_loss, device="cuda", metrics=copy.deepcopy(metrics), **options
    )
    result = trainer.fit(DATA, max_epochs=3, validation=DATA)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9)
    for rows, targets in list(DATA) * 3:
        optimizer.zero_grad()
        mse_loss(plain(rows.cuda()), targets.cuda()).backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=1e-3)
    outputs = ours(ROWS.cuda()).detach().cpu()
    for name, metric in metrics.items():
        expected = metric(outputs, TARGETS).item()
        assert result.metrics[f"val_{name}"] == pytest.approx(expected, abs=1e-3)
    return trainer


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("flattens", [False, True])
def test_an_lstm_and_its_metrics_match_plain_pytorch(flattens):
    check_against_plain(flattens)


@pytest.mark.filterwarnings("error:RNN module weights")
def test_an_lstm_stays_in_one_piece_under_the_average():
    model = Recurrent(flattens=False)
    optimizer, averaging = torch.optim.SGD(model.parameters(), 0.1), shoal.ModelAverage(0.5, 7)
    trainer = shoal.Trainer(model, optimizer, loss=mse_loss, device="cuda", averaging=averaging)
    result = trainer.fit(DATA, max_epochs=2, validation=DATA)
    last = model(ROWS.cuda())
    assert trainer.validate(DATA)["val_loss"] == pytest.approx(result.metrics["val_loss"])
    assert torch.equal(model(ROWS.cuda()), last)


def test_local_steps_match_plain_pytorch():
    check_against_plain(mode="sync", batches_per_step=1, local_steps=3)


def test_memory_that_cannot_be_pinned_is_only_slower(monkeypatch, caplog):
    pin = devices.pin
    monkeypatch.setattr(devices, "pin", lambda *given: (pin(*given), pin(*given)))  # CUDA refuses
    check_against_plain()
    assert "cannot pin" in caplog.text


def test_a_change_to_a_weight_is_refused():
    model = nn.Linear(1, 1)
    trainer = shoal.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), device="cuda")

    def train():
        for batch in trainer.batches(DataLoader(torch.ones(3, 1)), max_epochs=1):
            model(batch).backward()
            model.weight.data.add_(1)
            trainer.step()

    with pytest.raises(shoal.ShoalError, match="changed in place"):
        train()


def test_a_job_leaves_the_gpus_generator_as_it_was():
    model = Recurrent(flattens=False).cuda()
    before = torch.cuda.get_rng_state()
    trainer = shoal.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), loss=mse_loss)
    trainer.fit(DATA, max_epochs=1)
    assert torch.equal(torch.cuda.get_rng_state(), before)
