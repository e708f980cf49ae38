import math

import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator

from shoal.master.reporting.events import Events
from shoal.master.reporting.monitor import Monitor, Point
from shoal.proto.job_pb2 import Hooks, Mean, Timing

pytestmark = pytest.mark.pure


def second(records, **more):
    return Timing(batches=1, records=records, compute=1.0, **more)


def test_rates_follow_the_recent_past_and_fall_in_silence():
    monitor = Monitor()
    for now in range(200):
        monitor.hear("a", second(10 if now < 100 else 30), {}, now)
        monitor.hear("b", second(5, staleness=2), {}, now)
    report = monitor.report(199, steps_a_batch=0.5)
    assert (report.samples_per_second, report.steps_per_second) == pytest.approx((35, 1), abs=0.01)
    assert report.timing.staleness / report.timing.batches == pytest.approx(1)
    assert monitor.trainers(500)["a"].samples_per_second < 2


def test_the_last_trainer_is_kept_until_another_reports():
    monitor = Monitor()
    monitor.hear("a", second(10), {}, 0)
    monitor.forget("a")
    assert list(monitor.trainers(0)) == ["a"]
    monitor.hear("b", second(10), {}, 1)
    assert list(monitor.trainers(1)) == ["b"]


@pytest.mark.parametrize("seconds", [math.nan, math.inf, -1])
def test_a_report_that_makes_no_sense_is_left_out(seconds):
    monitor = Monitor()
    monitor.hear("a", second(10, data=seconds), {}, 0)
    assert not monitor.trainers(0)


def test_each_point_is_the_mean_since_the_last():
    monitor, hooks = Monitor(), Hooks(metrics={"val": 7}, metric_steps={"val": 2})
    script = [
        # step, loss, standing, points
        (1, 1.0, False, []),
        (2, 3.0, True, [Point(2, "loss", 2.0), Point(2, "val", 7, True)]),
        (2, 5.0, True, []),
        (12, 7.0, False, [Point(12, "loss", 6.0)]),
    ]
    for step, loss, standing, points in script:
        monitor.hear("a", second(1), {"loss": Mean(sum=loss, weight=1)}, 0)
        known = hooks if step > 1 else Hooks()
        assert monitor.take_points(step, 10_000, known, 0, standing=standing) == points


def test_a_deposed_masters_points_and_a_failed_write_leave_one_value_a_step(tmp_path):
    old, new = Events(tmp_path), Events(tmp_path)
    old.restart(0)
    old.write([Point(step, "loss", 1) for step in (1, 2, 3)])
    new.restart(1)
    old.write([Point(4, "loss", 1)])
    new.write([Point(2, "loss", 2)])
    (folder := tmp_path / "tensorboard/train").rename(tmp_path / "away")
    folder.touch()
    new.write([Point(3, "loss", 2)])
    folder.unlink()
    (tmp_path / "away").rename(folder)
    new.write([Point(5, "loss", 2)])
    read = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
    values = [(event.step, event.tensor_proto.float_val[0]) for event in read.Tensors("loss")]
    assert values == [(1, 1), (2, 2), (5, 2)]
