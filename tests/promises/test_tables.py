"""The promises, for tables."""

import json
from collections import Counter
from functools import partial

import numpy as np
from safetensors import safe_open

from shoal.checkpoint.listing import find_checkpoint
from shoal.checkpoint.manifest import read_manifest
from tests.support import faults
from tests.support.job import RECORDS
from tests.support.processes import ROOT


def bounded_figures(job):
    figures = Counter()
    for size in json.loads(job.command("status", "--json").output)["tables"]:
        if size["table"].startswith("bounded."):
            figures.update({(size["table"], n): size[n] for n in ("rows", "evicted", "held_back")})
    return figures


def test_the_same_bytes_on_one_shard_and_on_three_with_deaths_and_a_resize(new_job):
    options = {"sync": 4, "tables": True, "hooks": True, "epochs": 3}
    calm = new_job(**options)
    calm.start(1, 1)
    job = new_job(**options, gates=[20, 40], traps=["validation-1"])
    job.environment["SHOAL_CHECKPOINT_INTERVAL"] = 0.2
    job.master(3)
    shards = [job.pserver(), job.pserver("--transport", "grpc"), job.pserver()]
    assert job.trainer(fault=partial(faults.die_between_shards, 6)).wait() == -9
    job.trainer(), job.trainer("--transport", "grpc")

    job.wait_gate(20, trainers=2)  # their next lookups fail
    sizes = json.loads(job.command("status", "--json").output)["tables"]
    tally = [size for size in sizes if size["table"] == "tally.weight"]
    assert [size["shard"] for size in tally] == [1, 2, 3]
    assert sum(size["rows"] for size in tally) == RECORDS
    assert all(size["bytes"] > 12 * size["rows"] > 0 for size in sizes)
    shards[0].kill()
    shards[0] = job.pserver()
    job.open_gate(20)
    job.wait_gate("validation-1")
    shards[1].kill()
    job.pserver()
    job.open_gate("validation-1")
    job.wait_gate(40)
    job.command("scale", "--pservers", 2)
    job.open_gate(40)

    assert job.finish() == calm.finish()
    assert (job.counts(), job.story()) == ({3}, calm.story())
    assert job.status()["generation"] == 4
    assert f"'tally.weight' on shard 1: {RECORDS:,} rows" in calm.command("status").output
    ours, theirs = (bounded_figures(each) for each in (job, calm))
    assert ours == theirs and len(ours) == 6 and all(ours.values())


def test_a_shard_at_its_limit_has_the_job_saved_and_failed_and_it_goes_on_with_more(new_job):
    job = new_job()
    trainer = ["trainer", *job.where(), ROOT / "tests/scripts/grow.py"]
    job.master(2), job.pserver("--max-memory", "1Ti")
    job.pserver(fault=partial(faults.limit_memory, 140 << 20))
    assert job.spawn("trainer", trainer).wait() == 1
    assert [process.wait() for process in job.processes] == [1] * 4
    status = job.status()
    assert status["state"] == "failed"
    assert all(
        part in status["reason"] for part in ("--max-memory", "'clicks.weight'", "--pservers")
    )
    saved = read_manifest(find_checkpoint(job.dir))
    assert 2 < saved.ledger.steps < 42
    rows = sum(size.rows for part in saved.parts for size in part.tables)
    assert rows == 1 + 20_000 * (saved.ledger.steps - 2)

    job.master(3), job.pserver(), job.pserver(), job.pserver(), job.spawn("trainer", trainer)
    job.finish()
    with safe_open(job.dir / "model.safetensors", "np") as file:
        assert (np.sort(file.get_tensor("clicks.ids")) == [20_000, *range(40_000, 840_000)]).all()
        assert (file.get_tensor("clicks.weight") == 1).all()
    for part in find_checkpoint(job.dir).glob("part-*"):  # each shard has counted every batch
        with safe_open(part, "np") as file:
            assert [file.get_tensor(k).item() for k in file.keys() if "step" in k] == [42]  # noqa: SIM118
