import importlib
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.processes import ROOT, SHOAL


@pytest.mark.slow
@pytest.mark.parametrize("from_files", [False, True])
def test_it_learns_what_only_the_histories_tell(from_files, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    log = pa.table(importlib.import_module("dlrm").made_up_log(50_000))
    pq.write_table(log[:45_000], "train.parquet")
    pq.write_table(log[45_000:], "test.parquet")
    command = [*SHOAL, "run", "--trainers=2", "--pservers=2", ROOT / "examples/dlrm.py"]
    command += ["--data=train.parquet", "--test=test.parquet"] * from_files
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split("test AUC")[1]) > 0.8
