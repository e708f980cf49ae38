import shutil
import subprocess
import sys

import pytest

from tests.chaos.hosts import isolated
from tests.support.processes import ROOT


@pytest.mark.slow
def test_a_sync_run_with_hooks_and_tables_in_a_bucket():
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip", "weed")))
    if not tools or subprocess.run(isolated(["true"])).returncode:
        pytest.skip("this machine cannot make network namespaces")
    command = [sys.executable, "-m", "tests.chaos", "--runs", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "seed 0: same bytes" in done.stdout
