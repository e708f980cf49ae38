"""A checkpoint writes the rows that have changed, and any that is left opens whole."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import shoal
from shoal.checkpoint import folders
from shoal.checkpoint.manifest import read_manifest
from shoal.trainer.run import joining
from tests.support.small import adding, decode, numbers, total

pytestmark = pytest.mark.usefixtures("forked_roles")

ROWS = 5000


def train(folder, steps, every=5, more=(), **options):
    """A step changes 4 of the table's rows, and makes one."""
    joining._fits_by_folder.clear()
    torch.manual_seed(0)
    table = shoal.Embedding.from_pretrained(torch.randn(ROWS, 3), freeze=False)
    optimizer = torch.optim.SparseAdam(table.parameters(), 0.1)

    def step_fn(table, ids):
        return table(torch.cat([ids % 70, -ids[:1]])).sin().sum()

    trainer = shoal.Trainer(table, optimizer, step_fn=step_fn, dir=folder)
    keeping = shoal.ModelCheckpoint(every_n_train_steps=every)
    result = trainer.fit(
        DataLoader(range(1, 999), 4), max_steps=steps, callbacks=[keeping, *more], **options
    )
    return result, table.state_dict()


def rows_of(name):
    return read_manifest(Path("job/checkpoints", name)).rows


def test_deltas_are_small_are_merged_and_each_kept_checkpoint_stands_alone():
    _, final = train("job", 24, every=2)
    chains = [rows_of(f"checkpoint-{step:08d}") for step in range(2, 25, 2)]
    assert [len(chain) - 1 for chain in chains] == [1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3, 4]
    assert len({chain[0].part.file for chain in chains}) == 1
    assert chains[-1][-1].part.size < 0.02 * chains[-1][0].part.size
    assert len(final["ids"]) == ROWS + 24
    shutil.copytree("job/checkpoints/checkpoint-00000018", "alone")
    shutil.rmtree("job")
    shoal.load(table := shoal.Embedding(3), "alone")
    torch.testing.assert_close(table.state_dict(), train("short", 18, 99)[1], rtol=0, atol=0)


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"?" * 900)])
def test_a_damaged_delta_means_the_newest_checkpoint_before_it(harm):
    train("job", 30)
    file = rows_of("checkpoint-00000010")[-1].part.file
    for path in Path("job/checkpoints").glob(f"*/{file}"):
        harm(path)
    with pytest.raises(shoal.ShoalError, match=f"{file}' is damaged"):
        shoal.load(shoal.Embedding(3), "job")
    assert [name.step for name in folders.whole(Path("job"))] == [30, 25, 20, 15, 10, 5, 0]
    torch.testing.assert_close(train("job", 35)[1], train("whole", 35)[1], rtol=0, atol=0)
    assert "going back to an earlier checkpoint" in Path("roles.log").read_text()


def test_a_file_that_is_lost_during_the_job_is_not_built_on():
    class Lose(shoal.Callback):
        on_step_end_interval = 7

        def on_step_end(self):
            for path in Path("job/checkpoints").glob("*/rows-0.step-00000000*"):
                path.unlink()

    torch.testing.assert_close(
        train("job", 12, more=[Lose()])[1], train("whole", 12)[1], rtol=0, atol=0
    )
    assert "has lost a file" in Path("roles.log").read_text()


@pytest.mark.parametrize("old_data_stays", [False, True])
def test_a_folder_and_its_data_go_on_at_another_path(old_data_stays):
    adding(dir="job").fit(numbers(), max_epochs=1)
    shutil.copytree("job", "elsewhere/job")
    (shutil.copy if old_data_stays else shutil.move)("numbers.txt", "elsewhere/moved.txt")
    moved = shoal.Dataset("elsewhere/moved.txt", batch_size=2, decode=decode)
    assert (trainer := adding(dir="elsewhere/job")).fit(moved, max_epochs=2).steps == 6
    assert total(trainer) == 42 and "waiting for the storage" not in Path("roles.log").read_text()

    joining._fits_by_folder.clear()
    Path("other.txt").write_text("1\n2\n3\n4\n5\n7\n")
    other = shoal.Dataset("other.txt", batch_size=2, decode=decode)
    with pytest.raises(shoal.JobMismatchError, match=r"other\.txt' is not the job's .*moved\.txt"):
        adding(dir="elsewhere/job").fit(other, max_epochs=3)
