from collections import Counter

import pytest

from tests.simulation.sabotage import SABOTAGE
from tests.simulation.world import simulate

FAULTS = [f"{how} {role}" for how in ("kill", "pause") for role in ("master", "pserver", "trainer")]
FAULTS += [f"{how} in a hook or validation" for how in ("kill", "pause")]


@pytest.mark.parametrize("first", range(0, 200, 100))
def test_the_promises_hold_under_random_faults(first):
    fired = Counter()
    for seed in range(first, first + 100):
        print(f"replay with: make sim ARGS='--seed {seed}'")
        fired += simulate(seed).fired
    assert all(fired[fault] for fault in (*FAULTS, "delay", "drop", "repeat", "restart store"))


@pytest.mark.parametrize("seed", [2177, 2622])
def test_a_trainer_that_wakes_to_find_its_initial_folder_pruned(seed):
    assert simulate(seed).job().step > 0


def test_a_seed_replays_exactly(capsys):
    def trace(seed):
        simulate(seed, trace=True)
        return capsys.readouterr().out

    assert trace(3) == trace(3) != trace(4)


@pytest.mark.parametrize("rule", SABOTAGE)
def test_the_simulation_fails_without_each_rule(rule):
    with SABOTAGE[rule](), pytest.raises(AssertionError, match=r"P[1245]|the job failed"):
        for seed in range(1000):
            simulate(seed)
