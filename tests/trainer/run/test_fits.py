"""Several fits in one process: which go on, which begin a stage, and which are refused."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import shoal
from shoal.trainer.run import joining
from tests.support.small import adding, total

pytestmark = pytest.mark.usefixtures("forked_roles")

VALUES = torch.arange(1.0, 7.0)  # their sum is 21


def loader(values=VALUES, **options):
    return DataLoader(values, 2, **options)


def restart(**options):
    """As if the script were run again."""
    joining._fits_by_folder.clear()
    return adding(dir="job", **options)


def test_limits_are_totals_and_a_rate_may_change(caplog):
    trainer = adding(dir="job")
    first = trainer.fit(loader(), max_epochs=1)
    assert trainer.fit(loader(), max_epochs=1) == first and "nothing to train" in caplog.text
    trainer.optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(shoal.JobMismatchError, match=r"no effect: lr of group 0 is 0\.5 here"):
        trainer.fit(loader(), max_epochs=1)
    assert trainer.fit(loader(), max_epochs=2).steps == 6
    assert total(trainer) == 21 + 10.5
    assert "lr of group 0 is 0.5 here, and was 1.0 in the job" in caplog.text
    assert not Path("job/stages").exists()


@pytest.mark.parametrize(
    "folds",
    [
        [loader(VALUES[:4]), loader(VALUES[2:])],
        [loader(Subset(VALUES, keys)) for keys in ([0, 1, 2, 3], [2, 3, 4, 5])],
        [loader(sampler=SubsetRandomSampler(keys)) for keys in ([0, 1, 2, 3], [2, 3, 4, 5])],
    ],
    ids=["values", "subset", "sampler"],
)
def test_other_data_of_the_same_length_begins_a_stage(folds):
    trainer = adding(dir="job")
    results = [trainer.fit(fold, max_epochs=1) for fold in folds]
    assert total(trainer) == 10 + 18 and [result.steps for result in results] == [2, 2]
    assert results[1].model_path == Path("job/stages/2/model.safetensors").absolute()


def test_tensors_that_differ_in_one_item_begin_a_stage_which_has_its_own_log():
    trainer = adding(dir="job", step_fn=lambda model, batch: -model[0] * batch[0].sum())
    for values in torch.eye(100)[1:3]:
        trainer.fit(DataLoader(TensorDataset(values), 100), max_epochs=1, callbacks=shoal.Logger())
    assert total(trainer) == 2 and Path("job/stages/2/loss.log").read_text().count("\n") == 1


def test_a_script_that_is_run_again_replays_its_stages_and_may_extend_only_the_last(caplog):
    def script(first, second):
        trainer = restart()
        trainer.fit(loader(), max_epochs=first)
        between = total(trainer)
        trainer.fit(loader(VALUES[:2]), max_epochs=second)
        return between, total(trainer)

    assert script(1, 1) == (21, 24) and script(1, 3) == (21, 30)
    with pytest.raises(shoal.JobMismatchError, match=r"Stage 1 cannot train further.*shoal\.load"):
        script(2, 3)
    shoal.load((trainer := adding(dir="new")).model, "job", optimizer=[trainer.optimizer])
    assert "its last is in" in caplog.text
    trainer.fit(loader(), max_epochs=1)
    assert total(trainer) == 42


def test_one_longer_fit_goes_on_from_the_last_of_several():
    trainer = adding(dir="job")
    for epochs in (1, 2):
        trainer.fit(loader(), max_epochs=epochs)
    trainer = restart()
    assert trainer.fit(loader(), max_epochs=3).steps == 9 and total(trainer) == 63


def test_a_fit_that_was_left_by_break_is_replayed_as_it_ended():
    for _ in range(2):
        trainer = restart()
        for batch in trainer.batches(loader(), max_epochs=5):
            (-trainer.model[0] * batch.sum()).backward()
            trainer.step()
            break
        trainer.fit(loader(VALUES[4:]), max_epochs=1)
        assert total(trainer) == 3 + 11


def test_a_finished_job_does_not_pass_for_one_on_other_data():
    adding(dir="job").fit(loader(), max_epochs=1)
    with pytest.raises(shoal.JobMismatchError, match="no effect: the DataLoader's items are not"):
        restart().fit(loader(-VALUES), max_epochs=1)
    with pytest.raises(shoal.JobMismatchError, match="seed is 0 in the job and 1 here"):
        restart(seed=1).fit(loader(), max_epochs=2)


def test_a_second_fit_with_no_folder_says_that_its_limits_are_its_own(caplog):
    trainer = adding()
    assert [trainer.fit(loader(), max_epochs=1).steps for _ in range(2)] == [3, 3]
    assert total(trainer) == 42 and caplog.text.count("limits count from 0") == 1


def test_weights_that_a_fit_would_drop_are_warned_of_and_an_emptied_folder_starts_afresh(caplog):
    adding(dir="job").fit(loader(), max_epochs=1)
    adding(dir="job").fit(loader(), max_epochs=2)
    assert caplog.text.count("goes on from that one's checkpoint") == 1
    shutil.rmtree("job")
    trainer = adding(dir="job")
    assert trainer.fit(loader(), max_epochs=1).steps == 3
    assert total(trainer) == 21


def test_a_stopped_job_does_not_say_that_it_has_finished(caplog):
    caplog.set_level("INFO", "shoal")
    trainer = adding()
    for _ in trainer.batches(loader(), max_epochs=5):
        trainer.step()
        break
    said = caplog.text + Path("roles.log").read_text()
    assert "the job was stopped at step 1" in said and "finished" not in said
    assert trainer.is_global_zero and "there is no" not in said
