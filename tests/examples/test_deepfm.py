import importlib
import json
import subprocess
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from shoal.cli.app import app
from tests.support.processes import ROOT, SHOAL
from tests.support.reading import opened, records, saved


def deepfm(flags, *arguments):
    command = [*SHOAL, "run", "--dir", "job", *flags.split(), ROOT / "examples/deepfm.py"]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def lines(name):
    return [json.loads(line) for line in Path("job", name).read_text().splitlines()]


@pytest.mark.slow
def test_criteo_on_two_trainers_and_two_shards(real_data):
    """In sync mode, whose result is always the same. The benchmarks have the async figures."""
    data = real_data / "criteo/criteo_kaggle.tsv"
    done = deepfm("--trainers 2 --pservers 2", "--data", data, "--batches-per-step", "2")
    best = max(line["metrics"]["val_auc"] for line in lines("auc.log"))
    assert best >= 0.74
    assert f"best test AUC {best:.4f}" in done.stdout
    assert lines("loss.log")[-1]["samples"] == 2 * 64_000


@pytest.mark.slow
def test_its_options_from_yaml_under_the_command_line():
    rows = ("\t".join([str(n % 2), "-1", *[""] * 12, f"{n % 2:x}", *[""] * 25]) for n in range(100))
    Path("rows.tsv").write_text("\n".join(rows), "utf-8-sig", newline="\r\n")
    Path("job.yaml").write_text(
        "data: rows.tsv\ntest: rows.tsv\nauc: false\nwidths: [4, 4]\nbatch-size: 10\nlog-every: 10\n"
        "loss-log: train.log\nsave-every: 5\nprefix: ctr\nkeep: 9\n"
    )
    done = deepfm("", "--config", "job.yaml", "--keep", "2")
    first, second = (line["metrics"]["train_loss"] for line in lines("train.log"))
    assert second < first
    assert "ms/step" in done.stderr
    assert not Path("job/auc.log").exists()
    assert {path.name for path in Path("job/checkpoints").glob("ctr-*")} == {
        "ctr-00000015",
        "ctr-00000020",
    }


def test_its_three_inputs_give_the_same_batches(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("deepfm")
    rows = [
        ["1", "-2", "", *map(str, range(11)), "", *(f"0{n:x}" for n in range(25))],
        ["0", *["7"] * 13, *["a1"] * 26],
    ]
    saved("rows.tsv", "".join("\t".join(row) + "\n" for row in rows))
    expected = example.decode_text(records("rows.tsv", "lines"))
    for to in ("parquet", "tfrecord"):
        names = f"column_names={json.dumps(example.NAMES)}"
        CliRunner().invoke(
            app, ["data", "convert", "rows.tsv", "--to", to, "--out", to, "--option", names]
        )
        ((found, positions),) = opened(to).read(0, 2)
        torch.testing.assert_close(
            example.DECODERS[to](found.pick(positions)), expected, rtol=0, atol=0
        )
