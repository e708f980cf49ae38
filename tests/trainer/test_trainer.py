"""The public names, in a job that the test's own process starts."""

import json
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import shoal
from tests.support.small import adding, numbers, total

pytestmark = pytest.mark.usefixtures("forked_roles")


def test_a_loop_sees_the_records_in_order_on_the_newest_weights():
    trainer, seen = adding(dir="job"), []
    for batch in trainer.batches(
        numbers("1\n2\n3\n", decode=lambda lines: {"x": lines}), max_epochs=2
    ):
        seen.append((trainer.current_epoch, trainer.global_step, total(trainer), batch["x"]))
        (-trainer.model[0]).backward()
        trainer.step()
        assert trainer.model[0].grad is None
    assert seen == [
        (0, 0, 0, ["1", "2"]),
        (0, 1, 1, ["3"]),
        (1, 2, 2, ["1", "2"]),
        (1, 3, 3, ["3"]),
    ]
    assert total(trainer) == load_file("job/model.safetensors")["0"] == 4
    assert (trainer.current_epoch, trainer.global_step, trainer.is_global_zero) == (2, 4, True)


def test_limits_are_totals_and_a_higher_one_goes_on():
    def run(**limits):
        trainer = adding(dir="job")
        result = trainer.fit(data, **limits)
        return result.epochs, result.steps, result.stop_reason, total(trainer)

    data = numbers()
    assert run(max_steps=4, max_epochs=9) == (1, 4, "max_steps", 24)
    assert run(max_epochs=2) == (2, 6, "max_epochs", 42)
    assert run(max_epochs=1) == (2, 6, "max_epochs", 42)


def test_jobs_run_in_turn_each_in_a_new_folder_from_any_thread():
    trainer, results = adding(), []
    thread = threading.Thread(target=lambda: results.append(trainer.fit(numbers(), max_epochs=1)))
    thread.start()
    thread.join()
    results.append(trainer.fit(numbers("1\n1\n1\n"), max_epochs=1))
    assert results[0].model_path != results[1].model_path
    assert total(trainer) == 24
    # Losses of -21 * 2 and -23 * 1, weighted by their records.
    assert results[1].metrics == {"train_loss": pytest.approx((-42 * 2 - 23) / 3)}


def test_each_batch_has_its_own_random_numbers_and_the_scripts_are_put_back():
    def draw(_=None):
        return random.random(), np.random.rand(), torch.rand(()).item()

    def drawn():
        trainer, values = adding(), []
        for batch in trainer.batches(numbers(decode=draw), max_epochs=2):
            values += [*batch, *draw()]
            trainer.step()
        return values

    state = torch.get_rng_state()
    first = drawn()
    assert torch.equal(torch.get_rng_state(), state)
    draw()
    assert first == drawn()
    assert len(set(first)) == 36


def test_break_ends_the_job_where_it_is():
    trainer = adding(dir="job")
    for batch in trainer.batches(numbers(), max_epochs=100):
        (-trainer.model[0] * batch.sum()).backward()
        trainer.step()
        if trainer.global_step == 2:
            break
    assert total(trainer) == load_file("job/model.safetensors")["0"] == 10


@pytest.mark.parametrize(
    "mode", [{}, {"mode": "sync", "batches_per_step": 1}], ids=["async", "sync"]
)
def test_what_is_skipped_is_listed(mode):
    def step_fn(model, batch):
        return None if 5 in batch else -model[0] * batch.sum()

    trainer = adding(step_fn=step_fn, skip_nonfinite=True, dir="job", **mode)
    data = numbers(b"1\nx\ninf\n4\n5\n6\n\xff\ny\n9\n", max_bad_records=3)
    result = trainer.fit(data, max_epochs=2)
    assert (total(trainer), result.steps) == (20, 10)
    file = data.files[0]
    assert [(s.epoch, [n for _, n in s.records], s.reason[:24]) for s in result.skipped] == [
        (epoch, *skip)
        for epoch in (0, 1)
        for skip in [
            ([2], "ValueError: could not co"),
            ([3, 4], "the gradient of '0' is n"),
            ([5, 6], "step_fn returned None"),
            ([7], "ValueError: byte 1 is no"),
            ([8], "ValueError: could not co"),
        ]
    ]
    listed = [json.loads(line) for line in Path("job/skipped.jsonl").read_text().splitlines()]
    assert (len(listed), listed[0]["records"]) == (10, [[file, 2]])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("\n \n", {}, "The dataset has no records"),
        ("1\n", {"drop_last": True}, "drop_last=True leaves none"),
        ("1\nx\n2\ny\n", {"max_bad_records": 1}, "more than max_bad_records=1 .* record 4 of"),
        ("x\ny\n", {"max_bad_records": 5}, "Every batch was skipped"),
        ("1\n2\nnan\n4\n", {}, "records 3-4 of .*numbers.txt', the gradient of '0' is not finite"),
    ],
)
def test_bad_data_fails_the_job_and_names_the_cause(text, options, message):
    trainer = adding()
    with pytest.raises(shoal.ShoalError, match=message):
        trainer.fit(numbers(text, **options), max_epochs=1)
    assert np.isfinite(total(trainer))


def test_an_exception_in_decode_names_the_record_and_the_mended_file_runs():
    with pytest.raises(
        shoal.JobFailedError, match=r"record 4 of .*numbers.txt' \('four'\)"
    ) as caught:
        adding(dir="job").fit(numbers("1\n2\n3\nfour\n"), max_epochs=1)
    assert isinstance(caught.value.__cause__, ValueError)
    trainer = adding(dir="job")
    trainer.fit(numbers("1\n2\n3\n4\n"), max_epochs=1)
    assert total(trainer) == 10


def test_only_the_bad_record_is_skipped_where_decode_needs_several():
    hiccups = [ConnectionError(), ConnectionError()]

    def table(lines):
        if hiccups:
            raise hiccups.pop()
        return torch.from_numpy(np.loadtxt(lines, np.float32)[:, 0])

    trainer = adding()
    data = numbers("1 0\n2 0\nx 0\n4 0\n", batch_size=4, decode=table, max_bad_records=9)
    assert [s.records[0][1] for s in trainer.fit(data, max_epochs=1).skipped] == [3]
    assert total(trainer) == 7


def test_a_moved_folder_goes_on():
    adding(dir="old").fit(numbers(), max_epochs=1)
    Path("old").rename("new")
    trainer = adding(dir="new")
    assert trainer.fit(numbers(), max_epochs=2).model_path == Path.cwd() / "new/model.safetensors"
    assert total(trainer) == 42


def test_a_batch_that_raises_once_is_tried_again():
    errors = [OSError("a hiccup")]

    def step_fn(model, batch):
        if 3 in batch and errors:
            (model[0] * 100).backward()
            raise errors.pop()
        return -model[0] * batch.sum()

    trainer = adding(step_fn=step_fn)
    assert trainer.fit(numbers(), max_epochs=1).skipped == []
    assert (total(trainer), errors) == (21, [])


def change_rate(trainer):
    trainer.step()
    trainer.optimizer.param_groups[0]["lr"] = 0.5


def clamp_data(trainer):
    trainer.step()
    trainer.model[0].data.clamp_(1, 2)


def clamp(trainer):
    with torch.no_grad():
        trainer.model[0].clamp_(0, 1)
    trainer.step()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda t: t.optimizer.step(), r"Replace it with trainer.step\(\)"),
        (lambda t: t.scheduler.step(), r"scheduler.step\(\) was called"),
        (lambda t: None, r"without calling trainer.step\(\)"),
        (lambda t: (t.step(), t.step()), "twice for one batch"),
        (change_rate, r"param_groups changed during the job \(lr\)"),
        (clamp, "'0' was changed in place"),
        (clamp_data, "'0' was changed in place"),
        (lambda t: (t.step(), t.log("loss", 1)), "Call it before"),
    ],
    ids=[
        "optimizer.step",
        "scheduler.step",
        "no-step",
        "two-steps",
        "param_groups",
        "in-place",
        "data",
        "late-log",
    ],
)
def test_a_loop_that_misuses_the_trainer_is_told_how(body, message):
    trainer = adding(dir="job")
    trainer.scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 1000)
    with pytest.raises(shoal.ShoalError, match=message):
        for _ in trainer.batches(numbers(), max_epochs=1):
            body(trainer)
    assert not Path("job/model.safetensors").exists()
    trainer.optimizer.step()  # it is the user's again


def test_a_folder_that_cannot_be_written():
    Path("file").touch()
    with pytest.raises(shoal.ShoalError, match=r"Cannot write to the job's folder .*file/job"):
        adding(dir="file/job").fit(numbers(), max_epochs=1)


def test_a_data_loader_is_shuffled_and_collated():
    trainer, seen = adding(), []
    data = DataLoader(range(10), 3, shuffle=True, drop_last=True, collate_fn=tuple)
    for batch in trainer.batches(data, max_epochs=1):
        seen += batch
        trainer.step()
    assert len(set(seen)) == len(seen) == 9
    assert seen != sorted(seen)
