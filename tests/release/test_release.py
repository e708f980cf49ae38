"""What users have from the last release, their results, folders, pickles and programs, still holds.

Each side does all of its work in one fixture, and the tests compare the answers.
"""

import json
import re
import signal

import pytest

from tests.release.data import write_data
from tests.release.scripts.jobs import JOBS, KILL_AT, STEPS_AN_EPOCH
from tests.release.sides import ROOT, Side, unpack_release

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("release"), pytest.mark.timeout(900)]

KILLED = ["dense", "tables", "csv", "parquet"]
EXTENDED = ["dense", "tables"]
FIRST_EPOCHS = 2  # of the jobs that are extended
SURFACE = {"api": ("surface.api", {}), "commands": ("surface.commands", {})}


def training(kind, names, folder, function="jobs.train", **options):
    return {
        f"{kind}-{name}": (function, {"name": name, "folder": f"{folder}/{name}", **options})
        for name in names
    }


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    """Where both sides run, so that one finds the other's data, jobs and pickles in place."""
    return tmp_path_factory.mktemp("common")


@pytest.fixture(scope="module")
def release(tmp_path_factory, common):
    source = unpack_release(tmp_path_factory.mktemp("source"))
    side = Side(source, tmp_path_factory.mktemp("release"), common)
    write_data(common / "data", side.shoal)
    return side.run(
        SURFACE
        | training("whole", JOBS, "release")
        | training("killed", KILLED, "killed", kill=True)
        | training("short", EXTENDED, "short", epochs=FIRST_EPOCHS)
        | training("extended", EXTENDED, "twice", "jobs.train_twice", first_epochs=FIRST_EPOCHS)
        | {
            "model": ("pickles.save_model", {"folder": "release/model"}),
            "objects": ("pickles.save_objects", {"folder": "release/objects"}),
        }
    )


@pytest.fixture(scope="module")
def left(release, common):
    """The files and the latest checkpoint of each killed job, before the working tree goes on."""

    def look(folder):
        listed = json.loads(release.shoal("checkpoints", folder, "--json"))
        (step,) = {checkpoint["step"] for checkpoint in listed if checkpoint["latest"]}
        return {path.name for path in folder.iterdir()}, step

    return {name: look(common / "killed" / name) for name in KILLED}


@pytest.fixture(scope="module")
def tree(tmp_path_factory, common, left):
    return Side(ROOT, tmp_path_factory.mktemp("tree"), common).run(
        SURFACE
        | training("whole", JOBS, "tree")
        | training("resumed", KILLED, "killed")
        | training("extended", EXTENDED, "short")
        | {
            "model": ("pickles.use_model", {"folder": "tree/model"}),
            "objects": ("pickles.use_objects", {"folder": "tree/objects"}),
        }
    )


def test_every_process_imports_the_shoal_of_its_side(release, tree):
    assert release.source != tree.source
    for side in (release, tree):
        imports = side.imports()
        assert {"script", "master", "pserver"} <= set(imports)
        for command, files in imports.items():
            assert not [f for f in files if not f.is_relative_to(side.source / "shoal")], command


@pytest.mark.parametrize("name", JOBS)
def test_a_job_gives_the_same_bytes_metrics_logs_and_checkpoints(release, tree, name):
    expected = release.answer(f"whole-{name}")
    print(name, expected["story"]["sha256"])
    assert tree.answer(f"whole-{name}") == expected


def test_each_hook_leaves_something_to_compare(release):
    story = release.answer("whole-tables")["story"]
    assert story["end"] == [4, 4 * STEPS_AN_EPOCH, "should_stop"]
    assert {"train_loss", "val_loss", "val_auc", "val_accuracy", "hooks"} <= set(story["metrics"])
    assert [name.split("-")[0] for name in story["kept"]] == [
        *["best"] * 2,
        *["checkpoint"] * 2,
        "saved",
    ]
    assert story["best"] in story["kept"]
    assert story["logs"]["loss.log"] and story["logs"]["validation.log"]
    assert len(story["states"][0]["ran"]) == 8


@pytest.mark.parametrize("name", KILLED)
def test_a_job_that_was_killed_under_the_release_goes_on(release, left, tree, name):
    release.answer(f"killed-{name}", status=-signal.SIGKILL)
    whole = release.answer(f"whole-{name}")["story"]
    files, step = left[name]
    assert {"store.sqlite", "index"} <= files and "model.safetensors" not in files
    assert 0 < step < KILL_AT < whole["end"][1] and step % STEPS_AN_EPOCH
    assert tree.answer(f"resumed-{name}") == {"first_step": step, "story": whole}


@pytest.mark.parametrize("name", EXTENDED)
def test_a_job_that_the_release_finished_goes_on_with_more_epochs(release, tree, name):
    _, steps, reason = release.answer(f"short-{name}")["story"]["end"]
    expected = release.answer(f"extended-{name}")
    assert (expected["first_step"], reason) == (steps, "max_epochs")
    assert tree.answer(f"extended-{name}") == expected


def test_a_pickled_model_predicts_the_same_and_is_trained_on(release, tree):
    saved, loaded = release.answer("model"), tree.answer("model")
    assert loaded["outputs"] == saved["before"] != loaded["trained on"]
    assert loaded == saved["loaded"]


def test_pickled_datasets_decoders_callbacks_and_results_work(release, tree):
    expected = release.answer("objects")
    assert expected["result"]["skipped"] and expected["result"] == expected["a job of the parts"]
    assert tree.answer("objects") == expected


def test_the_api_has_lost_nothing(release, tree):
    old, new = release.answer("api"), tree.answer("api")
    assert "Trainer takes seed=0, keyword-only" in old["facts"]
    # An argument that was required may have gained a default.
    relaxed = {re.sub(r"(takes \w+)=None,", r"\1,", fact) for fact in new["facts"]}
    assert sorted(set(old["facts"]) - set(new["facts"]) - relaxed) == []
    assert [n for n, was in old["required"].items() if set(new["required"][n]) - set(was)] == []


def test_the_commands_have_lost_nothing(release, tree):
    old, new = release.answer("commands"), tree.answer("commands")
    assert {"shoal run takes --pservers", "shoal data convert takes --to"} <= set(old)
    assert sorted(set(old) - set(new)) == []
