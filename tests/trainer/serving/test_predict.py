"""`predict` writes each record's outputs once, whoever dies."""

import importlib
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shoal
from tests.support.job import RECORDS
from tests.support.processes import ROOT
from tests.support.reading import saved
from tests.support.small import decode


@pytest.mark.slow
@pytest.mark.parametrize("fits", [True, False])
def test_under_kills_it_equals_one_plain_process(fits, new_job, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/scripts")
    job, model = new_job(), importlib.import_module("predict").build().eval()
    weights = job.dir if fits else job.folder / "weights.pt"
    if not fits:
        torch.save(model.state_dict(), weights)
    script = [ROOT / "tests/scripts/predict.py", job.folder, output := job.folder / "scores"]
    process = job.run("--trainers", 2, script=script + [weights] * (not fits))
    job.wait_gate("predict", trainers=2)
    assert not (output / "_SUCCESS").exists()
    job.open_gate("predict")
    assert process.wait() == 0, process.output
    assert len(list(job.folder.glob("killed-*"))) == 3

    found = pq.read_table(output).to_pydict()
    assert found["record"] == found["number"] == list(range(RECORDS))
    assert len(set(found["pid"])) > 2
    shoal.load(model, weights)
    torch.testing.assert_close(torch.tensor(found["scores"]), model(torch.arange(RECORDS)))
    others = {path.name for path in output.iterdir() if path.suffix != ".parquet"}
    assert others == {"_SUCCESS", "_shoal-sample"}


def doubling(weight=2.0):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, weight)
    return shoal.Trainer(model)


PAIRS = DataLoader([(torch.tensor([n / 1]), 0) for n in range(5)], 2, shuffle=True)


def test_it_goes_on_with_its_own_output_and_never_touches_anothers():
    doubling().predict(PAIRS, output="a/out")
    whole = {path: path.read_bytes() for path in Path("a/out").iterdir()}
    expected = {"record": [0, 1, 2, 3, 4], "prediction": [[0], [2], [4], [6], [8]]}
    assert pq.read_table("a/out").to_pydict() == expected
    for name in ("_SUCCESS", "part-00001.parquet"):
        Path("a/out", name).unlink()
    doubling().predict(PAIRS, output="a/out")

    def halved(model, batch):
        return {"prediction": model(batch[0]) / 2}

    for trainer, data, options in [
        (doubling(2.00001), PAIRS, {}),
        (doubling(), DataLoader(PAIRS.dataset[:4], 2), {}),
        (doubling(), PAIRS, {"predict_fn": halved}),
        (doubling(), PAIRS, {"output": "a"}),
        (doubling(), PAIRS, {"output": "a/out/_SUCCESS"}),
    ]:
        with pytest.raises(shoal.ShoalError, match="Nothing is changed"):
            trainer.predict(data, **{"output": "a/out"} | options)
    assert {path: path.read_bytes() for path in Path("a/out").iterdir()} == whole


def test_it_writes_to_a_bucket(s3):
    bucket = s3.new_prefix()
    doubling().predict(PAIRS, output=f"{bucket}/out")
    files, path = importlib.import_module("fsspec").url_to_fs(f"{bucket}/out")
    assert pq.read_table(path, filesystem=files)["record"].to_pylist() == [0, 1, 2, 3, 4]
    assert files.exists(f"{path}/_SUCCESS") and not [
        f for f in files.find(path) if "_temporary/" in f
    ]


def test_bad_records_are_left_out_up_to_the_limit():
    def score(most):
        data = shoal.Dataset("numbers.txt", batch_size=2, decode=decode, max_bad_records=most)
        doubling().predict(data, output=str(most), predict_fn=lambda _, x: {"x": x.view(-1)})

    saved("numbers.txt", "a\nb\n3\nc\n5\n")
    score(3)
    assert pq.read_table("3").to_pydict() == {"record": [2, 4], "x": [3, 5]}
    for most, message in ((0, r"record 1 of .*numbers\.txt"), (2, "more than max_bad_records=2")):
        with pytest.raises(shoal.ShoalError, match=message):
            score(most)
        assert not Path(str(most), "_SUCCESS").exists()


@pytest.mark.parametrize(
    ("predict_fn", "message"),
    [
        (lambda _, batch: batch[0], "must return a dict"),
        (lambda _, batch: {"record": batch[0]}, "any names but 'record'"),
        (lambda _, batch: {"mean": batch[0].mean()}, "'mean' has 1 entries for a batch of 2"),
        (lambda _, batch: {"x": object()}, "cannot store the column 'x'"),
        (lambda _, batch: {str(len(batch[0])): batch[1]}, "differ from the first batch's"),
        (lambda _, batch: 1 / 0, "items 0-1 .* raised ZeroDivisionError"),
    ],
)
def test_a_bad_predict_fn_is_named(predict_fn, message):
    with pytest.raises(shoal.ShoalError, match=message):
        doubling().predict(PAIRS, output="out", predict_fn=predict_fn)
    assert not Path("out/_SUCCESS").exists()


def test_a_trainer_without_an_optimizer_cannot_train():
    with pytest.raises(shoal.ShoalError, match="needs an optimizer"):
        doubling().batches(PAIRS, max_epochs=1)


def test_a_dataset_is_iterated_in_the_order_of_its_files():
    saved("a.csv", "x,y\n1,a\n2,b\n3\n")
    saved("b.csv", "x,y\n4,d\n5,e\n")
    options = {"batch_size": 2, "shuffle": True, "decode": lambda rows: rows["x"].to_pylist()}
    assert list(shoal.Dataset("*.csv", max_bad_records=1, **options)) == [[1, 2], [4], [5]]
    assert len(list(shoal.Dataset("*.csv", max_bad_records=1, drop_last=True, **options))) == 2
    with pytest.raises(shoal.ShoalError, match="has a bad record"):
        list(shoal.Dataset("*.csv", **options))
    with pytest.raises(KeyError, match=r"begins at record 1 of .*b\.csv"):
        list(shoal.Dataset("b.csv", batch_size=2, decode=lambda rows: rows["z"]))
