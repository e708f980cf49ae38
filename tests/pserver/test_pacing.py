import threading
from contextlib import ExitStack

from shoal.pserver import pacing as turns
from shoal.pserver.pacing import PUSH, REPLY, Pacing
from tests.support.waiting import wait_until


def test_turns_come_in_order_and_the_directions_do_not_wait_for_each_other(monkeypatch):
    monkeypatch.setattr(turns, "_LONGEST_SECONDS", 1000)
    link, order, threads = Pacing(), [], []

    def reply(number, pace):
        with link.take(pace, REPLY):
            order.append(number)

    with ExitStack() as lanes:
        paces = [lanes.enter_context(link.lane()) for _ in range(4)]
        paces[0].rate = 1e-9  # so a turn has all the time that it needs
        with link.take(paces[0], REPLY):
            for number in (1, 2, 3):
                last = link._last[REPLY]
                threads.append(threading.Thread(target=reply, args=(number, paces[number])))
                threads[-1].start()
                wait_until(lambda last=last: link._last[REPLY] is not last, "it to queue")
            with link.take(paces[1], PUSH):
                order.append("push")
        for thread in threads:
            thread.join()
    assert order == ["push", 1, 2, 3]


def test_a_paused_trainer_loses_its_turn():
    link = Pacing()
    with link.lane() as paused, link.lane() as other:
        paused.rate = 100.0
        with link.take(paused, REPLY):
            held = link._last[REPLY]
            with link.take(other, REPLY):
                assert not held.over.is_set()
