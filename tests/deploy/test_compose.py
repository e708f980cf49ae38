import pytest

from shoal.process.settings import Settings
from tests.deploy import scenarios
from tests.deploy.cluster import play
from tests.deploy.definitions import ROLES, compose_file, from_compose
from tests.deploy.tools import call, need

SCRIPT = """
import sys, shoal, torch
from parsing import decode

model = torch.nn.Linear(1, 1)
data = shoal.Dataset("line.txt", batch_size=10, decode=decode, shuffle=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
trainer = shoal.Trainer(model, optimizer, loss=torch.nn.functional.mse_loss)
trainer.fit(data, max_epochs=int(sys.argv[1]))
print("slope", round(model.weight.item(), 1))
"""
PARSING = """
import torch

def decode(lines):
    return torch.tensor([[float(value) for value in line.split()] for line in lines]).split(1, 1)
"""


def test_roles_can_be_scaled_and_stopped_and_are_not_restarted_for_ever():
    services = compose_file()["services"]
    for name, service in services.items():
        assert not service.keys() & {"ports", "container_name"}, name
    for role in ROLES:
        policy, _, times = services[role]["restart"].partition(":")
        assert policy == "on-failure" and int(times) > 0
        assert int(services[role]["stop_grace_period"].removesuffix("s")) > Settings.grace_period
        assert services[role]["depends_on"].keys() == {"etcd", "token"}


def test_one_variable_sets_the_shards_and_tells_the_master(tmp_path):
    containers = from_compose(tmp_path, SHOAL_PSERVERS="3")
    assert containers["pserver"].replicas == 3
    assert containers["master"].environment["SHOAL_PSERVERS"] == "3"


def test_the_token_is_private_and_made_once(tmp_path):
    command = from_compose(tmp_path)["token"].command
    command = [word.replace("/etc/shoal/token", str(tmp_path)) for word in command]
    assert call(*command) == ""
    first = (tmp_path / "token").read_text()
    assert (tmp_path / "token").stat().st_mode & 0o777 == 0o600
    call(*command)
    assert (tmp_path / "token").read_text() == first
    (tmp_path / "token").write_text("")  # as after a kill while it was being written
    call(*command)
    assert (tmp_path / "token").read_text() not in ("", first)


def test_the_demo_finishes_with_a_shard_replaced_under_a_new_address(tmp_path):
    need("etcdctl")
    play(scenarios.short_demo_with_a_shard_replaced, from_compose(tmp_path / "volumes"), tmp_path)


@pytest.mark.slow
def test_one_variable_runs_a_script_of_one_s_own_on_four_trainers(tmp_path):
    need("etcdctl")
    (app := tmp_path / "my app").mkdir()
    (app / "train.py").write_text(SCRIPT)
    (app / "parsing.py").write_text(PARSING)
    (app / "line.txt").write_text("".join(f"{x / 100} {3 * x / 100}\n" for x in range(-100, 100)))
    containers = from_compose(tmp_path / "volumes", PWD=str(app), SHOAL_SCRIPT="train.py 30")
    containers["trainer"].replicas = 4

    play(scenarios.calm, containers, tmp_path)

    said = [log.read_text() for log in (tmp_path / "logs").glob("*-trainer")]
    assert ["slope 3.0" in text for text in said] == [True] * 4
    demo = from_compose(tmp_path)["master"].environment
    for name in ("SHOAL_JOB", "SHOAL_DIR"):
        assert containers["master"].environment[name] != demo[name]


@pytest.mark.slow
def test_the_demo_finishes_in_a_bucket(tmp_path):
    need("etcdctl", "weed", "curl")
    containers = from_compose(tmp_path / "volumes", "compose.bucket.yaml")
    play(scenarios.short_demo_in_a_bucket, containers, tmp_path)
