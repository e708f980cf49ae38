"""Validation, hooks, schedules and the log keep the promises when processes die in them."""

import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

import shoal
from tests.scripts import classify


def owner(processes, pid):
    (process,) = (process for process in processes if process.pid == pid)
    return process


def test_three_trainers_validate_as_one_process_though_one_is_killed(new_job):
    job = new_job()
    job.master(2), job.pserver(), job.pserver()
    arguments = ["trainer", *job.where(), classify.__file__, job.folder]
    trainers = [job.spawn("trainer", arguments) for _ in range(3)]
    job.wait_gate("validation", trainers=3)
    trainers[0].kill()
    job.open_gate("validation")
    job.finish()
    assert "another trainer takes over its validation" in job.processes[0].output

    model, inputs, labels = classify.make()
    shoal.load(model, job.dir)
    with torch.no_grad():
        scores = model.eval()(inputs).squeeze(1).sigmoid()
    expected = {
        "val_loss": log_loss(labels, scores),
        "val_accuracy": accuracy_score(labels, scores > 0.5),
        "val_auc": roc_auc_score(labels, scores),
        "val_positives": labels.mean().item(),
    }
    assert len(job.results()) == 2
    for fitted, validated in job.results():
        assert fitted.pop("positives") == pytest.approx(expected["val_positives"])
        del fitted["train_loss"]
        # Two scores that tie in only one of the computations move the AUC by 2e-6.
        assert fitted == validated == pytest.approx(expected, abs=1e-5)


def test_a_sync_job_ends_the_same_whoever_dies(new_job, etcd):
    options = {"sync": 4, "hooks": True, "epochs": 9, "patience": 4}
    calm = new_job(**options)
    calm.start(1, 1)
    traps = ["validation_end-1", "epoch_end-2", "epoch_start-3", "validation-3"]
    job = new_job(etcd, **options, gates=[10], traps=traps)
    job.environment["SHOAL_CHECKPOINT_INTERVAL"] = 0.5
    master, shards, _ = job.start(2, 1)
    job.wait_gate(10)
    job.trainer(), job.trainer(), job.master(2), job.pserver()
    job.wait_status("two more trainers", lambda _: len(job.pids("trainer")) == 3)
    job.open_gate(10)
    for trap, victim in zip(traps, [None, shards[1], master, None], strict=True):
        (pid,) = job.wait_gate(trap)
        (victim or owner(job.processes, pid)).kill()
        job.open_gate(trap)

    assert job.finish() == calm.finish()
    story = job.story()
    assert story == calm.story()
    assert (story["epochs"], story["stop_reason"]) == (5, "should_stop")
    assert [line["step"] for line in story["validation.log"]] == [18, 36, 54, 72, 90]
    assert len(story["loss.log"]) == 5 * 4
    assert len(story["history"]) == 2 + 5 * 3
