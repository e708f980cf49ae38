"""Hooks and the stock callbacks, with 32 records in batches of 8."""

import json
import logging
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import shoal
from shoal.checkpoint import kept
from shoal.trainer.hooks.callbacks import HOOKS
from tests.support.small import adding, total

pytestmark = pytest.mark.usefixtures("forked_roles")

DATA = DataLoader(torch.ones(32), 8)
SYNC = {"mode": "sync", "batches_per_step": 1}


class Record(shoal.Callback):
    def __init__(self):
        self.seen = []
        for hook in set(HOOKS) - {"on_log"}:  # which a Logger may have
            setattr(self, hook, self._recorder(hook.removeprefix("on_")))

    def _recorder(self, hook):
        return lambda trainer: self.seen.append((hook, trainer.current_epoch, trainer.global_step))

    def count(self, hook):
        return sum(seen[0] == hook for seen in self.seen)


def kept_names():
    return sorted(kept.steps(Path("job")))


def lines(name):
    return [json.loads(line) for line in Path("job", name).read_text().splitlines()]


def test_the_order_of_hooks_and_what_they_are_given():
    class Arguments(shoal.Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            given.append(
                (pl_module is trainer.model, outputs["loss"].item(), len(batch), batch_idx)
            )

        def on_validation_batch_end(self, trainer, batch_idx):
            given.append((trainer.model.training, torch.is_grad_enabled(), batch_idx))

    record, given, data = Record(), [], DataLoader(torch.ones(3), 2)
    adding().fit(data, max_epochs=1, validation=data, callbacks=[record, Arguments()])
    assert record.seen == [
        ("fit_start", 0, 0),
        ("train_epoch_start", 0, 0),
        ("train_batch_start", 0, 0),
        ("train_batch_end", 0, 1),
        ("train_batch_start", 0, 1),
        ("train_batch_end", 0, 2),
        ("validation_start", 0, 2),
        ("validation_batch_end", 0, 2),
        ("validation_batch_end", 0, 2),
        ("validation_end", 0, 2),
        ("train_epoch_end", 0, 2),
        ("fit_end", 1, 2),
    ]
    assert given == [(True, 0, 2, 0), (True, -2, 1, 1), (False, False, 0), (False, False, 1)]


def test_a_users_callback_can_log_and_keep_checkpoints_as_the_stock_ones_do():
    class Own(shoal.Callback):
        on_step_end_interval, on_log_interval = 2, 3

        def on_log(self, line):
            logged.append((line["step"], line["samples"]))

        def on_step_end(self, trainer):
            job = trainer.job
            for step in job.kept_steps("own"):
                job.drop_checkpoint("own", step)
            job.keep_checkpoint("own")
            job.set_best_checkpoint("own", trainer.global_step)

        def keeps_checkpoint(self, trainer, prefix, step):
            return step == trainer.job.steps_per_epoch

    logged = []
    result = adding(dir="job", **SYNC).fit(DATA, max_epochs=2, callbacks=Own())
    assert logged == [(3, 24), (4, 32), (7, 56), (8, 64)]
    assert kept_names() == ["own-00000004", "own-00000008"]
    assert result.best_path.name == "own-00000008"


def test_only_a_job_hook_can_keep_a_checkpoint():
    class Early(shoal.Callback):
        def on_train_batch_start(self, trainer):
            trainer.job.keep_checkpoint("own")

    with pytest.raises(shoal.ShoalError, match="only in a job hook"):
        adding().fit(DATA, max_epochs=1, callbacks=Early())


def test_a_job_has_one_log():
    class Own(shoal.Callback):
        def on_log(self, line):
            pass

    with pytest.raises(shoal.ShoalError, match="one log"):
        adding().fit(DATA, max_epochs=1, callbacks=[Own(), shoal.Logger()])


def test_a_job_run_again_trains_only_the_further_epochs():
    adding(dir="job").fit(DATA, max_epochs=2, callbacks=Record())
    result = adding(dir="job").fit(DATA, max_epochs=5, callbacks=(record := Record()))
    assert (result.steps, result.epochs, record.count("train_batch_end")) == (20, 5, 12)
    assert [epoch for hook, epoch, _ in record.seen if hook == "train_epoch_end"] == [2, 3, 4]


def test_max_steps_ends_an_epoch_with_its_hook_and_the_last_checkpoints_stay(monkeypatch):
    monkeypatch.setenv("SHOAL_KEEP_CHECKPOINTS", "1")
    saver = shoal.ModelCheckpoint(every_n_train_steps=2, keep_last=2, prefix="my model")
    trainer, record = adding(dir="job"), Record()
    result = trainer.fit(DATA, max_steps=10, callbacks=[record, saver])
    ends = [seen[1:] for seen in record.seen if seen[0] == "train_epoch_end"]
    assert (result.stop_reason, ends) == ("max_steps", [(0, 4), (1, 8), (2, 10)])
    assert kept_names() == ["my model-00000008", "my model-00000010"]
    assert (shoal.load(trainer.model, "job", step=8), total(trainer)) == (8, 64)
    with pytest.raises(shoal.ShoalError, match=r"step 6\. The steps that it has kept: 8, 10"):
        shoal.load(trainer.model, "job", step=6)


@pytest.mark.parametrize(
    ("hook", "mode"),
    [("on_train_batch_start", {}), ("on_train_batch_end", {}), ("on_train_batch_end", SYNC)],
)
def test_a_stop_in_the_third_batch(hook, mode):
    def stop(trainer, batch_idx):
        trainer.should_stop |= batch_idx == 2

    stopper, record, trainer = shoal.Callback(), Record(), adding(dir="job", **mode)
    setattr(stopper, hook, stop)
    result = trainer.fit(DATA, max_epochs=5, callbacks=[record, stopper])
    assert (record.count("train_batch_end"), record.count("train_epoch_end")) == (3, 1)
    assert (result.steps, result.stop_reason, trainer.should_stop) == (3, "should_stop", True)


def test_a_loop_of_ones_own_saves_and_stops_and_the_stop_holds_until_the_limit_is_raised():
    trainer = adding(dir="job")
    for _ in trainer.batches(DATA, max_epochs=5):
        trainer.step()
        if trainer.global_step == 2:
            trainer.save_checkpoint()
        trainer.should_stop = trainer.global_step == 5
    trainer.save_checkpoint()
    assert kept_names() == ["saved-00000002", "saved-00000005"]
    assert adding(dir="job").fit(DATA, max_epochs=5).steps == 5
    assert adding(dir="job").fit(DATA, max_epochs=6).steps == 24


def losses(*values):
    """A trainer whose validation gives these, epoch by epoch."""

    def step_fn(model, batch):
        return -model[0] if model.training else torch.tensor(values[trainer.current_epoch])

    return (trainer := adding(step_fn=step_fn, dir="job"))


def test_a_constant_loss_stops_after_three_epochs():
    stopping = shoal.EarlyStopping("val_loss", patience=2)
    result = losses(*[1.0] * 9).fit(DATA, max_epochs=9, validation=DATA, callbacks=stopping)
    assert (result.epochs, result.stop_reason) == (3, "should_stop")


def test_the_best_is_kept_and_patience_lasts_over_runs():
    def fit(epochs):
        callbacks = [
            shoal.EarlyStopping("val_loss", 0.5, patience=3, mode="max"),
            shoal.ModelCheckpoint(monitor="val_loss", mode="max", save_top_k=2),
        ]
        trainer = losses(1.0, 3.0, 3.5, 2.0, 3.25, 9.0)
        return trainer.fit(DATA, max_epochs=epochs, validation=DATA, callbacks=callbacks)

    assert fit(4).stop_reason == "max_epochs"
    result = fit(6)
    assert (result.epochs, result.best_path.name) == (5, "checkpoint-00000012")
    assert kept_names() == ["checkpoint-00000012", "checkpoint-00000020"]


@pytest.mark.parametrize(("every", "steps"), [(1, list(range(1, 14))), (5, [5, 10, 13])])
def test_an_epoch_of_100_records_is_logged(every, steps, caplog):
    caplog.set_level(logging.INFO, "shoal")
    data = DataLoader(torch.arange(100.0), 8)
    trainer = adding(step_fn=lambda model, batch: 0 * model[0] + batch.mean(), dir="job")
    trainer.fit(data, max_epochs=1, validation=data, callbacks=shoal.Logger(every))
    ends = [min(100, 8 * step) for step in steps]
    means = [(start + end - 1) / 2 for start, end in zip([0, *ends], ends, strict=False)]
    found = [(n["step"], n["samples"], n["metrics"]["train_loss"]) for n in lines("loss.log")]
    assert found == list(zip(steps, ends, means, strict=True))
    assert lines("validation.log") == [{"epoch": 0, "step": 13, "metrics": {"val_loss": 49.5}}]
    assert sum("train_loss" in message for message in caplog.messages) == len(steps)
    assert sum("ms/step" in message for message in caplog.messages) == 1


def test_ckpt_path_goes_back_and_the_log_follows():
    def fit(folder, epochs, **options):
        trainer, callbacks = adding(dir=folder), [shoal.ModelCheckpoint(), shoal.Logger(4)]
        result = trainer.fit(DATA, max_epochs=epochs, callbacks=[*callbacks, record], **options)
        return result.steps, total(trainer)

    record = Record()
    assert fit("job", 3) == (12, 96)
    assert fit("job", 2, ckpt_path="job/checkpoints/checkpoint-00000004") == (8, 64)
    assert [line["step"] for line in lines("loss.log")] == [4, 8]
    assert fit("other", 3, ckpt_path="job") == (12, 96)
    assert record.count("train_batch_end") == 12 + 4 + 4


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_batch_end"])
def test_an_exception_in_a_hook_fails_the_job_with_its_traceback(hook):
    def divide():
        calls.append(hook)
        return 1 / 0

    callback, calls = shoal.Callback(), []
    setattr(callback, hook, divide)
    with pytest.raises(shoal.JobFailedError, match="divide raised ZeroDivisionError") as caught:
        adding(dir="job").fit(DATA, max_epochs=2, callbacks=callback)
    assert (type(caught.value.__cause__), calls) == (ZeroDivisionError, [hook])


def test_two_savers_with_one_prefix_keep_what_either_wants():
    savers = [shoal.ModelCheckpoint(every_n_epochs=2), shoal.ModelCheckpoint(monitor="val_loss")]
    adding(dir="job").fit(DATA, max_epochs=5, validation=DATA, callbacks=savers)
    assert sorted(kept.steps(Path("job")).values()) == [8, 16, 20]


def test_what_a_job_hook_logs_shows_at_once_and_is_checked_only_when_new():
    class Score(shoal.Callback):
        def on_validation_end(self, trainer):
            trainer.log("score", -trainer.current_epoch)
            seen.append(trainer.callback_metrics["score"])

    seen, callbacks = [], [Score(), shoal.EarlyStopping("score", patience=1)]
    options = {"validation": DATA, "val_every_n_epochs": 3, "callbacks": callbacks}
    assert (adding(dir="job").fit(DATA, max_epochs=7, **options).epochs, seen) == (7, [-2, -5])
    with pytest.raises(shoal.ShoalError, match="need validation="):
        adding(dir="job").fit(DATA, max_epochs=8, callbacks=shoal.EarlyStopping("val_loss"))


def test_a_save_just_before_break_is_kept():
    trainer = adding(dir="job")
    for _ in trainer.batches(DATA, max_epochs=1):
        trainer.step()
        trainer.save_checkpoint()
        break
    assert kept_names() == ["saved-00000001"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model[0].data.clamp_(max=1), "changed in place"),
        (lambda model: model.requires_grad_(False), "runs in only one trainer"),
    ],
)
def test_a_job_hook_that_changes_the_model_is_refused(change, message):
    class Change(shoal.Callback):
        def on_train_epoch_end(self, trainer):
            change(trainer.model)

    with pytest.raises(shoal.ShoalError, match=message):
        adding().fit(DATA, max_epochs=2, callbacks=Change())


def test_a_monitored_name_that_is_never_produced_lists_those_that_are():
    with pytest.raises(shoal.ShoalError, match=r"'val_los'.*\['train_loss', 'val_loss'\]"):
        adding().fit(DATA, max_epochs=2, validation=DATA, callbacks=shoal.EarlyStopping("val_los"))


class Misspelt(shoal.Callback):
    def on_epoch_end(self):
        raise AssertionError


class Unsaveable(shoal.Callback):
    def state_dict(self):
        return {"best": torch.ones(1)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Misspelt, "would never be called"),
        (Unsaveable, "is not JSON"),
        (lambda: shoal.Logger, "instances of shoal.Callback"),
        (lambda: [shoal.Logger(), shoal.Logger()], "one Logger"),
        (lambda: shoal.Logger(0), "every_n_steps must be"),
        (lambda: shoal.ModelCheckpoint(prefix="../up"), "prefix must be"),
        (lambda: shoal.ModelCheckpoint(save_top_k=2), "needs a monitor"),
        (lambda: shoal.EarlyStopping("val_loss", mode="auto"), "'min' or 'max'"),
        (lambda: shoal.EarlyStopping("val_loss", float("nan")), "min_delta must be"),
    ],
)
def test_a_bad_callback_is_refused_before_any_job(make, message):
    with pytest.raises(shoal.ShoalError, match=message):
        adding(dir="job").fit(DATA, max_epochs=1, callbacks=make())
    assert not Path("job").exists()
