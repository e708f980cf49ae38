"""`shoal.load`, `shoal checkpoints` and `shoal export`."""

import copy
import gzip
import io
import json
import re
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import shoal
from shoal.checkpoint.formats.paddle_tar import write_tar
from shoal.cli.app import app

IDS = torch.arange(8).view(4, 2) % 5


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2))


def optimizers(model):
    return [
        torch.optim.Adagrad(model[0].parameters(), 0.1, lr_decay=0.1),
        torch.optim.Adam(model[1].parameters(), 0.1, amsgrad=True),
        torch.optim.SGD(model[3].parameters(), 0.1, momentum=0.9),
    ]


def step_fn(model, batch):
    return model(batch).square().mean()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its folder, with steps 1 to 4 kept, and its final weights."""
    model, folder = network(), tmp_path_factory.mktemp("job")
    trainer = shoal.Trainer(model, optimizers(model), step_fn=step_fn, dir=folder)
    saver = shoal.ModelCheckpoint(every_n_train_steps=1)
    trainer.fit(DataLoader(IDS), max_epochs=1, callbacks=saver)
    return folder, model.state_dict()


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_plain_pytorch_takes_the_same_next_step(job, dtype):
    stock = optimizers(model := network(1).to(dtype))
    assert shoal.load(model, job[0], step=3, optimizer=stock) == 3
    step_fn(model, IDS[3:]).backward()
    for optimizer in stock:
        optimizer.step()
    torch.testing.assert_close(model.float().state_dict(), job[1], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["w.safetensors", "w.tar", "w.tar.gz"])
def test_what_is_exported_loads_under_any_name_and_is_cast(job, name):
    assert "Wrote step 4" in command("export", job[0], name).output
    model = network(1).double()
    assert shoal.load(model, Path(name).rename("renamed")) == (4 if "safe" in name else 0)
    assert model[1].weight.dtype == torch.float64
    torch.testing.assert_close(model.float().state_dict(), job[1], rtol=0, atol=0)


def test_a_tar_has_paddles_layout(job):
    command("export", job[0], "w.tar", "--step", 4)
    with tarfile.open("w.tar") as archive:
        for name, expected in {
            "0.weight": job[1]["0.weight"],
            "3.weight": job[1]["3.weight"].T,
        }.items():
            header = struct.pack("<IIQ", 0, 4, expected.numel())
            assert archive.extractfile(name).read() == header + expected.numpy().tobytes()


def test_the_checkpoints_are_listed(job):
    rows = json.loads(command("checkpoints", job[0], "--json").stdout)
    assert [row["step"] for row in rows if row["kept"]] == [1, 2, 3, 4]
    assert [row["step"] for row in rows if row["latest"]] == [4]
    assert "checkpoint-00000002" in command("checkpoints", job[0]).stdout
    assert command("checkpoints", "nowhere").exit_code == 2


def test_torch_files_load_plain_wrapped_and_renamed(job):
    torch.save(job[1], "plain.pt")
    torch.save({"model": {f"module.{k}": v for k, v in job[1].items()}, "step": 7}, "wrapped.pt")
    first, second = network(1), network(2)
    assert shoal.load(first, "plain.pt") == 0
    assert shoal.load(second, "wrapped.pt", rename=lambda name: name.removeprefix("module.")) == 7
    torch.testing.assert_close([first.state_dict(), second.state_dict()], [job[1], job[1]])


def test_a_folder_without_a_checkpoint_gives_0_and_says_so(caplog):
    Path("empty").mkdir()
    assert shoal.load(network(), "empty") == 0
    assert "holds no checkpoint yet" in caplog.text


def test_a_misfit_lists_every_difference_and_changes_nothing(job, caplog):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 9), nn.Linear(9, 1))
    before = copy.deepcopy(model.state_dict())
    listing = (
        r"Missing: '2.weight', '2.bias'. Extra: '3.weight', '3.bias'. Misshapen: '1.weight' \("
    )
    with pytest.raises(shoal.ShoalError, match=listing):
        shoal.load(model, job[0])
    torch.testing.assert_close(model.state_dict(), before)
    shoal.load(model, job[0], strict=False)
    torch.testing.assert_close(model.state_dict(), before | {"0.weight": job[1]["0.weight"]})
    assert re.search(listing, caplog.text)


def test_a_folder_with_only_a_file_of_weights(job):
    Path("saved").mkdir()
    torch.save(job[1], "saved/pytorch_model.bin")
    with pytest.raises(shoal.ShoalError, match=r"it has 'pytorch_model\.bin'\. Name that file"):
        shoal.load(network(), "saved")
    shutil.copy(job[0] / "model.safetensors", "saved")
    shoal.load(model := network(1), "saved")
    torch.testing.assert_close(model.state_dict(), job[1])


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


def tar_bytes(change=lambda name, data: data):
    write_tar(whole := io.BytesIO(), [("weight", np.ones((2, 1))), ("bias", np.ones(1))])
    whole.seek(0)
    with (
        tarfile.open(fileobj=whole) as old,
        tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as new,
    ):
        for member in old:
            data = change(member.name, old.extractfile(member).read())
            member.size = len(data)
            new.addfile(member, io.BytesIO(data))
    return out.getvalue()


def safetensors_bytes():
    save_file(nn.Linear(2, 1).state_dict(), "whole")
    return Path("whole").read_bytes()


def torch_bytes(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"<html>Not found</html>", "is not safetensors"),
        (lambda: safetensors_bytes()[:-1], "not a whole safetensors"),
        (lambda: torch_bytes({"weight": Trap()}), "not safe to load"),
        (lambda: torch_bytes({"weight": torch.ones(1)})[:-40], "not a whole torch"),
        (lambda: tar_bytes()[:520], "not a whole Paddle"),
        (lambda: tar_bytes()[:2060], "cut short"),
        (lambda: tar_bytes()[:2048], "Missing: 'bias'"),
        (lambda: gzip.compress(tar_bytes())[:-9], "not a whole Paddle"),
        (lambda: tar_bytes(lambda name, data: data[:-1] if name == "bias" else data), "is cut"),
        (lambda: gzip.compress(tar_bytes(lambda _, data: data + bytes(1 << 24))), "oversized"),
    ],
)
def test_a_bad_file_is_refused(content, message):
    Path("file").write_bytes(content())
    with pytest.raises(shoal.ShoalError, match=message):
        shoal.load(nn.Linear(2, 1), "file")
    assert {path.name for path in Path().iterdir()} <= {"file", "whole"}


def test_a_bad_request_is_refused(job):
    one = shutil.copytree(job[0] / "checkpoints/checkpoint-00000002", Path("one"))
    model = network()
    for path, options, message in [
        ("nowhere", {}, "There is no 'nowhere'"),
        (one, {"step": 2}, "is one checkpoint"),
        (one, {"averaged": True}, "holds no model average"),
        (one, {"optimizer": torch.optim.RMSprop(model.parameters())}, "was trained by"),
    ]:
        with pytest.raises(shoal.ShoalError, match=message):
            shoal.load(model, path, **options)
    torch.testing.assert_close(model.state_dict(), network().state_dict())
    assert shoal.load(model, one) == 2


def test_paddles_own_housing_model(real_data):
    rows = torch.from_numpy(np.loadtxt(real_data / "housing/housing.data", np.float32))
    features = rows[:, :13]
    features = (features - features.mean(0)) / (features.amax(0) - features.amin(0))
    shoal.load(model := nn.Linear(13, 1), real_data / "housing/fit_a_line.tar")
    assert round((model(features[404:]) - rows[404:, 13:]).square().mean().item(), 2) == 13.33


def test_a_torch_file_is_loaded_with_a_warning_where_that_is_not_safe(monkeypatch, caplog):
    torch.save((model := torch.nn.Linear(1, 1)).state_dict(), "weights.pt")
    for version, warns in [("2.10.0", False), ("2.9.1", True)]:
        monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
        shoal.load(model, "weights.pt")
        assert ("only if you trust it" in caplog.text) == warns
