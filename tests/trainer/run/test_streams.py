"""Streams as a script sees them. The trainer's one weight is the sum of all that it has trained on."""

import json
import logging
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torchmetrics
from torch import nn

import shoal
from tests.support.small import adding, decode, total

pytestmark = pytest.mark.usefixtures("forked_roles")


def arrive(name, content):
    """As a writer that says when it has finished."""
    (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    (path.parent / "_SUCCESS").touch()


def stream(files="data", **options):
    defaults = {"batch_size": 2, "decode": decode, "poll_interval": 0.05, "idle_timeout": 0}
    return shoal.Stream(files, **defaults | options)


def column(batch):
    rows = batch if isinstance(batch, list) else batch.to_pylist()
    return torch.tensor([row["x"] for row in rows], dtype=torch.float32)


def night(data=None, callbacks=(), **limits):
    trainer = adding(dir="job")
    result = trainer.fit(data or stream(), callbacks=callbacks, **limits)
    return total(trainer), result


def masters_log():
    return Path("roles.log").read_text()


def test_each_night_trains_only_what_is_new():
    arrive("b/1.txt", "1\n2\n4\n")
    assert night()[0] == 7
    assert night()[0] == 7
    shutil.rmtree("data/b")
    arrive("a/late.txt", "8\n")
    arrive("c/1.txt", "16\n32\n")
    weight, result = night()
    assert (weight, result.epochs, result.steps, result.stop_reason) == (63, 2, 4, "idle")
    assert not list(Path("job").glob("fits/*")), "a loop of nights has piled up closed fits"


def test_a_file_that_changes_after_it_was_taken_is_named_and_not_trained_again():
    arrive("1.txt", "1\n2\n4\n")
    night(max_steps=1)
    arrive("1.txt", "100\n")
    assert night()[0] == night()[0] == 7
    assert masters_log().count("data/1.txt' changed after being taken") == 1


def parquet(**columns):
    pq.write_table(pa.table(columns), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("jsonl", '{"x": 1}\n', {"other.jsonl": ('{"y": 100}\n', "raised KeyError")}),
        (
            "csv",
            "x,y\n1,a\n",
            {
                "cut.csv.gz": (b"\x1f\x8b\x08\x00 and no more", "cut or corrupt"),
                "fewer.csv": ("x\n100\n", "has the column 'y'"),
                "more.csv": ("x,y,z\n100,a,1\n", "has the column 'z'"),
                "ragged.csv": ("x,y\n100,a\n100,a,b,c\n100,a\n", "bad record"),
                "text.csv": ("x,y\n100,a\noops,b\n", "types that do not fit"),
                "README": ("Ask the data team.\n", "looks like lines"),
            },
        ),
        (
            "parquet",
            parquet(x=[1], y=["a"]),
            {
                "cut.parquet": (parquet(x=[100], y=["a"])[:-20], "cut.parquet"),
                "other.parquet": (parquet(x=["100"], y=["a"]), "types that do not fit"),
            },
        ),
    ],
)
def test_a_bad_file_is_set_aside_until_it_is_mended(kind, good, bad):
    arrive(f"0.{kind}", good)
    night(stream(decode=column))
    for name, (content, _) in bad.items():
        arrive(name, content)
    arrive(f"z.{kind}", good)
    weight, result = night(stream(decode=column))
    reasons = {Path(skip.records[0][0]).name: skip.reason for skip in result.skipped}
    assert weight == 2 and reasons.keys() == bad.keys()
    assert all(cause in reasons[name] for name, (_, cause) in bad.items()), reasons
    assert len(Path("job/skipped.jsonl").read_text().splitlines()) == len(bad)

    arrive(mended := next(name for name in reversed(bad) if name.endswith(kind)), good)
    if (deleted := next(iter(bad))) != mended:
        Path("data", deleted).unlink()
    weight, result = night(stream(decode=column))
    listed = {Path(skip.records[0][0]).name for skip in result.skipped}
    assert weight == 3 and listed == bad.keys() - {mended, deleted}


def test_later_files_get_the_columns_and_types_of_the_first():
    seen = []

    def note(batch):
        seen.append((batch.schema.names, [str(kind) for kind in batch.schema.types]))
        return column(batch)

    for day, text in enumerate(["x,id,z\n1,a7,\n", "z,ID,x\n5,007,2\n", "x,id,z\n4,8,\n"]):
        arrive(f"{day}.csv", text)
        weight, _ = night(stream(decode=note))
    assert weight == 7 and seen[-4:] == [(["x", "id", "z"], ["int64", "string", "int64"])] * 4


def test_a_stray_file_among_the_first_does_not_set_the_columns():
    for name, text in {"a.csv": "k,v\n1,2\n", "b.csv": "x,y\n1,a\n", "c.csv": "x,y\n2,a\n"}.items():
        arrive(name, text)
    weight, result = night(stream(decode=column))
    assert weight == 3 and [skip.records for skip in result.skipped] == [
        ((os.path.abspath("data/a.csv"), 0),)
    ]


def test_bad_records_count_for_each_file_and_are_named_after_their_file_is_gone():
    arrive("1.txt", "1\nx\n")
    arrive("2.txt", "y\n2\n")
    night(stream(max_bad_records=1))
    shutil.rmtree("data")
    arrive("3.txt", "4\n8\nz\n")
    weight, result = night(stream(max_bad_records=1))
    places = [(s.epoch, Path(s.records[0][0]).name, s.records[0][1]) for s in result.skipped]
    assert weight == 15 and sorted(places) == [(0, "1.txt", 2), (0, "2.txt", 1), (1, "3.txt", 3)]


def test_a_file_that_decode_refuses_is_set_aside_and_taken_once_the_script_allows_it():
    arrive("1.txt", "1\n")
    night()
    arrive("2.txt", "v\nw\n2\n")
    arrive("3.txt", "4\n")
    weight, result = night(stream(max_bad_records=1))
    (skip,) = result.skipped
    assert weight == 5 and "Decoding record 1 of" in skip.reason and skip.records[0][1] == 0
    assert night(stream(max_bad_records=2))[0] == 7


def test_a_bad_record_that_the_sample_has_missed_is_left_out_and_listed(caplog):
    arrive("1.txt", "1\n" * 10_000 + "x\n" + "1\n" * 190_000)
    with caplog.at_level(logging.WARNING, "shoal"):
        weight, result = night(stream(batch_size=4096))
    assert weight == 200_000 and [skip.records[0][1] for skip in result.skipped] == [10_001]
    assert "leaves out record 10001 of" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [("elsewhere", "is not there"), ("data/*.csv", "No file in"), ("data", "none of its first")],
)
def test_a_stream_that_can_train_nothing_fails(files, message):
    arrive("1.zip", b"PK\x03\x04")
    with pytest.raises(shoal.JobFailedError, match=message):
        night(stream(files))


def test_limits_count_steps_and_segments_over_all_runs():
    arrive("1.txt", "1\n2\n4\n8\n16\n")
    endless = stream(idle_timeout=None)
    assert night(endless, max_steps=1)[0] == 3
    arrive("2.txt", "32\n")
    weight, result = night(endless, max_epochs=1)
    assert (weight, result.stop_reason) == (31, "max_epochs")
    assert night()[0] == 63


def test_should_stop_holds_for_one_run():
    class Stopper(shoal.Callback):
        def on_train_batch_end(self, trainer):
            trainer.should_stop = trainer.global_step == 1

    arrive("1.txt", "1\n2\n4\n8\n")
    weight, result = night(stream(idle_timeout=None), Stopper())
    assert (weight, result.stop_reason) == (3, "should_stop")
    assert night(callbacks=Stopper())[0] == 15


def test_hooks_validation_schedules_and_kept_checkpoints_go_by_segment_and_by_step():
    seen = []

    class Feeder(shoal.Callback):
        on_step_end_interval = 2

        def on_step_end(self, trainer):
            seen.append(("step", trainer.global_step))

        def on_train_epoch_start(self, trainer):
            seen.append(("start", trainer.current_epoch, trainer.job.steps_per_epoch))

        def on_train_epoch_end(self, trainer):
            seen.append(("end", trainer.global_step, trainer.callback_metrics["val_loss"]))
            if text := ["16\n", "32\n32\n32\n32\n32\n", ""][trainer.current_epoch]:
                arrive(f"day-{trainer.current_epoch}/1.txt", text)

    arrive("first/1.txt", "1\n2\n4\n")
    Path("held-out.txt").write_text("-1\n")
    model = nn.ParameterList([torch.zeros(())])
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    trainer = shoal.Trainer(
        model,
        optimizer,
        step_fn=lambda model, batch: -model[0] * batch.sum(),
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        dir="job",
    )
    trainer.fit(
        stream(),
        validation=shoal.Dataset("held-out.txt", batch_size=1, decode=decode),
        callbacks=[Feeder(), shoal.ModelCheckpoint(keep_last=2), shoal.Logger(2)],
    )
    assert seen == [
        *[("start", 0, 2), ("step", 2), ("end", 2, 7)],
        *[("start", 1, 1), ("end", 3, 7 + 8)],
        *[("start", 2, 3), ("step", 4), ("step", 6), ("end", 6, 7 + 8 + 40)],
    ]
    assert trainer.job.kept_steps("checkpoint") == {3, 6}
    lines = map(json.loads, Path("job/loss.log").read_text().splitlines())
    assert [(line["epoch"], line["step"]) for line in lines] == [(0, 2), (1, 3), (2, 5), (2, 6)]


def test_a_replay_reads_the_files_again_and_names_one_that_is_gone(monkeypatch):
    monkeypatch.setenv("SHOAL_STORAGE_TIMEOUT", "1")
    for day, text in enumerate(["x\n1\n", "x\n2\n", "x\n4\n", "x\n8\n"]):
        arrive(f"{day}.csv", text)
        night(stream(decode=column), shoal.ModelCheckpoint())
    assert not list(Path("job").glob("streams/*/indexes/[123]"))
    weight, result = night(stream(decode=column), ckpt_path="job/checkpoints/checkpoint-00000002")
    assert (weight, result.steps) == (15, 4)
    Path("data/1.csv").unlink()
    with pytest.raises(shoal.JobFailedError, match=r"1\.csv', which segment 2 still needs"):
        night(stream(decode=column), ckpt_path="job/checkpoints/checkpoint-00000001")
    with pytest.raises(shoal.JobFailedError, match="another log"):
        adding(dir="other").fit(stream(), ckpt_path="job/checkpoints/checkpoint-00000001")


@pytest.mark.parametrize("mode", [{}, {"mode": "sync", "batches_per_step": 1}])
def test_metrics_are_those_of_each_batch_before_it_was_trained(mode):
    def make():
        torch.manual_seed(0)
        model = nn.Linear(1, 1)
        metrics = {
            "auc": torchmetrics.AUROC("binary"),
            "binned": torchmetrics.AUROC("binary", thresholds=20),
            "accuracy": torchmetrics.Accuracy("binary"),
        }
        return model, torch.optim.SGD(model.parameters(), 0.5), metrics

    def pairs(lines):
        numbers = decode(lines)[:, None]
        return numbers.sin(), (numbers.sin() + numbers.mul(7).cos() > 0).float()

    days, loss, expected = [range(30), range(30, 77)], nn.BCEWithLogitsLoss(), []
    model, optimizer, metrics = make()
    for day in days:
        for start in range(0, len(day), 4):
            inputs, targets = pairs(day[start : start + 4])
            for metric in metrics.values():
                metric.update(model(inputs).detach().sigmoid(), targets.long())
            optimizer.zero_grad()
            loss(model(inputs), targets).backward()
            optimizer.step()
        expected.append({f"train_{name}": m.compute().item() for name, m in metrics.items()})
        for metric in metrics.values():
            metric.reset()

    for day in days:
        arrive(f"{day.start}.txt", "\n".join(map(str, day)))
        model, optimizer, metrics = make()
        trainer = shoal.Trainer(model, optimizer, loss=loss, metrics=metrics, dir="job", **mode)
        data = stream(batch_size=4, decode=pairs)
        trainer.fit(data, max_steps=11, callbacks=shoal.Logger(segment_file=None))  # cuts one short
        result = trainer.fit(data, callbacks=shoal.Logger())
    lines = [json.loads(line) for line in Path("job/segments.log").read_text().splitlines()]
    assert result.metrics == pytest.approx(
        expected[1] | {"train_loss": lines[-1]["metrics"]["train_loss"]}
    )
    assert lines[-1]["metrics"] == result.metrics


def test_metrics_that_outgrow_the_ledger_are_left_out_with_a_warning(caplog):
    class Total(torchmetrics.CatMetric):
        def compute(self):
            return super().compute().sum()

    def step_fn(model, batch):
        return model[0] * 0, torch.ones(800_000)

    found = []
    for day, text in enumerate(["1\n", "1\n2\n3\n"]):
        arrive(f"{day}.txt", text)
        trainer = adding(step_fn=step_fn, metrics={"all": Total()}, dir="job")
        with caplog.at_level(logging.WARNING, "shoal"):
            found.append(trainer.fit(stream(batch_size=1)).metrics.get("train_all"))
    assert found == [800_000, None] and "over 8 MiB" in caplog.text


def test_it_is_refused_where_data_must_have_an_end():
    trainer, data = adding(), stream()
    for call in (
        lambda: trainer.validate(data),
        lambda: trainer.predict(data, output="out"),
        lambda: trainer.fit(data, validation=data),
    ):
        with pytest.raises(shoal.ShoalError, match="A Stream has no end"):
            call()
    with pytest.raises(shoal.ShoalError, match="poll_interval"):
        stream(poll_interval=0)
