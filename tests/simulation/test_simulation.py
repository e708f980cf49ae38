import pytest

from tests.simulation.model import Model
from tests.simulation.sabotage import SABOTAGE
from tests.simulation.world import Work, World, simulate

FAULTS = [f"{how} {role}" for how in ("kill", "pause") for role in ("master", "pserver", "trainer")]
FAULTS += [f"{how} in a hook or validation" for how in ("kill", "pause")]
FAULTS += [f"storage {how}" for how in ("fails", "loses checkpoints/", "loses the folder")]
FAULTS += ["drain several roles", "put out", "kill between two fits", "replay a closed fit"]
FAULTS += [
    "job in a bucket",
    "train during a save",
    "write a delta",
    "merge deltas",
    "write a new base",
    "a stream of several segments",
]
# Only to save time: where a search from 0 last found its failure.
FIRST_SEEDS = {
    "refuse_old_requests": 30,
    "equal_ledgers": 70,
    "roll_back_rows": 30,
    "wait_for_checkpoints": 50,
    "copy_rows_aside": 45,
    "remember_taken_files": 12,
}


def test_the_promises_hold_under_random_faults():
    """At least 100 seeds, and as many more as it takes for the rarest fault to fire."""
    missing = {*FAULTS, "delay", "drop", "repeat", "restart store"}
    for seed in range(500):
        print(f"replay with: make sim ARGS='--seed {seed}'")
        missing -= {fault for fault, count in simulate(seed).fired.items() if count}
        if seed >= 99 and not missing:
            break
    assert not missing


def test_a_trainer_that_wakes_to_find_its_initial_folder_pruned(monkeypatch):
    world, write, found = World(0, Work(7, 2, 0, 12)), Model.write_initial, []

    def stall_first(model, folder):
        if not found:
            found.append(folder.exists())
            world.start("trainer", 0)
            world.scheduler.current().paused_until = world.scheduler.now + 60
            world.scheduler.sleep(0.1)
            found.append(folder.exists())
        return write(model, folder)

    monkeypatch.setattr(Model, "write_initial", stall_first)
    world.run()
    assert (found, len(world.results[0])) == ([True, False], 2)


def test_trainers_join_a_new_master_that_has_to_begin_the_job_again():
    fired = simulate(1855).fired
    assert fired["storage loses checkpoints/"] and fired["kill master"]


def test_a_seed_replays_exactly(capsys):
    def trace(seed):
        simulate(seed, trace=True)
        return capsys.readouterr().out

    assert trace(3) == trace(3) != trace(4)


@pytest.mark.parametrize("rule", SABOTAGE)
def test_the_simulation_fails_without_each_rule(rule):
    with SABOTAGE[rule](), pytest.raises(AssertionError, match=r"P[1245]|the job failed"):
        for seed in range(FIRST_SEEDS.get(rule, 0), 1000):
            simulate(seed)
