import pytest

from shoal.master.reporting.events import Events
from shoal.master.reporting.historian import Sieve
from shoal.master.reporting.monitor import Point
from shoal.monitoring.curves import Curves
from shoal.monitoring.history import History
from shoal.monitoring.record_files import Appender, Tail
from shoal.proto.history_pb2 import Moment


def at(time, step, state="running", trainers=2, **more):
    return Moment(time=time, step=step, state=state, trainers=trainers, **more)


@pytest.mark.parametrize(
    ("moments", "expected"),
    [
        # A shard dies, and the job goes back to step 60.
        (
            [at(0, 0), at(10, 100), at(14, 100, "recovering"), at(15, 60), at(20, 110)],
            {"useful": 11, "redone": 4, "waiting": 5},
        ),
        # A validation is work, and the wait for a dead trainer's lease is not.
        (
            [
                at(0, 0),
                at(5, 0, checkpoint=True),
                at(6, 10),
                at(16, 10, trainers=1),
                at(17, 20, trainers=1),
            ],
            {"useful": 7, "waiting": 10},
        ),
        # A trainer is stuck, which a checkpoint meanwhile does not hide.
        (
            [at(0, 0), at(2, 10), at(50, 10, checkpoint=True), at(62, 10, reason="a trainer")],
            {"useful": 2, "waiting": 60},
        ),
        # The shards outlive a master, and the step is not known meanwhile.
        (
            [at(0, 0), at(10, 100), at(13, None, "recovering", term=1), at(14, 100, term=1)],
            {"useful": 10, "waiting": 4},
        ),
        # The next stage counts from 0.
        (
            [at(0, 0), at(10, 100, "finished"), at(30, 0, stage=1), at(35, 9, stage=1)],
            {"useful": 15, "idle": 20},
        ),
    ],
)
def test_what_the_time_went_on(tmp_path, moments, expected):
    files = Appender(tmp_path, tmp_path / "history", "moments")
    files.append(moment.SerializeToString() for moment in moments)
    (history := History(tmp_path)).update()
    seconds = history.timeline(None)["seconds"]
    assert seconds == pytest.approx(dict.fromkeys(seconds, 0) | expected)


def test_a_long_job_keeps_few_moments_and_the_last_step_before_a_stall():
    sieve, day = Sieve(), 86_400
    kept = [m for second in range(1, day) for m in sieve.sift(at(second, second))]
    assert len(kept) < 4000
    assert [m for second in range(day, day + 100) for m in sieve.sift(at(second, day - 1))] == []
    kept += sieve.sift(at(day + 100, day - 1, "recovering"))
    assert [moment.time for moment in kept[-2:]] == [day - 1, day + 100]


def test_a_record_is_read_once_and_only_when_it_is_whole(tmp_path):
    files, tail = Appender(tmp_path, tmp_path / "notes", "note"), Tail(tmp_path / "notes")
    files.append([b"first", b"second"])
    (file,) = (tmp_path / "notes").iterdir()
    whole = file.read_bytes()
    for size in range(len(whole) + 1):
        file.write_bytes(whole[:size])
        assert list(tail.read()) == {21: [b"first"], len(whole): [b"second"]}.get(size, [])
    files.end_file()
    files.append([b"third"])
    assert list(tail.read()) == [b"third"]


def test_curves_drop_what_was_rolled_back_and_go_on_through_stages(tmp_path):
    curves, first = Curves(tmp_path), Events(tmp_path)
    first.write([Point(step, "train_loss", 1) for step in (1, 2, 3)])
    curves.update(0)
    first.restart(1)
    first.write([Point(2, "train_loss", 2), Point(2, "val_loss", 5, True), Point(2, "auc", 1)])
    (tmp_path / "stages/2").mkdir(parents=True)
    Events(tmp_path / "stages/2").write([Point(1, "train_loss", 3)])
    curves.update(1)
    assert curves.subjects() == ["loss", "auc"]
    assert curves.of("loss") == [("train_loss", [1, 2, 3], [1, 2, 3], 0), ("val_loss", [2], [5], 0)]
