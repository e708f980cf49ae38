"""The two Shoals that are compared, the released one and the working tree, and how each is run."""

import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

RELEASE = "fa676db"
ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).parent / "scripts"


def unpack_release(folder):
    git = ["git", "-C", ROOT]
    if not shutil.which("git"):
        _give_up("there is no git")
    found = subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True, text=True)
    if found.returncode:
        _give_up(f"git lacks {RELEASE}, as in a shallow clone: {found.stderr.strip()}")
    archive = subprocess.check_output([*git, "archive", RELEASE])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def _give_up(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"cannot build the release: {reason}")


class Side:
    """The Shoal in `source`. Its tasks run in `cwd`, and their logs and answers go to `folder`."""

    def __init__(self, source, folder, cwd):
        self.source, self._folder, self._cwd = source, folder, cwd
        self._environment = {k: v for k, v in os.environ.items() if not k.startswith("SHOAL_")} | {
            "PYTHONPATH": os.pathsep.join([str(source), str(SCRIPTS)]),
            "IMPORTS_FILE": str(folder / "imports"),
            "OMP_NUM_THREADS": "1",
        }

    def _python(self, *arguments):
        command = [sys.executable, "-P", *arguments]
        done = subprocess.run(
            command, cwd=self._cwd, env=self._environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def shoal(self, *arguments):
        return self._python("-m", "shoal", *arguments)

    def run(self, tasks):
        """Takes {name: ("module.function", arguments)}. Tasks overlap, so none may need another."""
        statuses = self._python(SCRIPTS / "worker.py", self._folder, json.dumps(tasks))
        self._statuses = json.loads(statuses)
        return self

    def answer(self, task, status=0):
        """What the task returned, once it is known to have ended with this status."""
        assert self._statuses[task] == status, (self._folder / f"{task}.log").read_text()
        return None if status else json.loads((self._folder / f"{task}.json").read_text())

    def imports(self):
        """The files of Shoal that were imported, by command: "master", "pserver" and so on."""
        files = defaultdict(set)
        for line in (self._folder / "imports").read_text().splitlines():
            command, file = line.split(" ", 1)
            files[command].add(Path(file))
        return files
