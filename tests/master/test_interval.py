import pytest

from shoal.master.checkpoints.interval import Interval

pytestmark = pytest.mark.pure


def test_a_number_keeps_its_meaning():
    assert Interval(60, now=0).seconds([1, 2, 3], now=4) == 60


def test_it_grows_with_the_cost_and_shrinks_in_a_bad_spell():
    interval, day = Interval(None, now=0), 86_400
    assert interval.seconds([], now=5) == interval.seconds([day], now=day) == 19
    assert interval.seconds([day - 15, day], now=day) == 1.2
    for _ in range(20):
        interval.note_cost(held=1, writing=14)
    assert interval.seconds([], now=day) == 240
    assert interval.seconds([day - 15, day], now=day) == 7.5
    assert interval.seconds([day - 15, day], now=2 * day) == 240
