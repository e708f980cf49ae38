"""The programs that tests/install-deploy-tools.sh fetches, and the commands of the doc pages."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT

PATH = os.pathsep.join(
    [str(ROOT / ".tools/bin"), str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"]
)


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program, path=PATH)]:
        pytest.skip(f"no {', '.join(missing)}: run tests/install-deploy-tools.sh --slow")


def run(*command, env=None, **options):
    # The default keeps kubectl away from any real cluster of the user's.
    env = os.environ | {"PATH": PATH, "KUBECONFIG": os.devnull} | (env or {})
    return subprocess.run(command, capture_output=True, text=True, env=env, **options)


def call(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def documented(text, page="deployment.md"):
    """The first block of code on the page that has this text in it."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    return next(block for block in blocks if text in block)


def certificate_recipe():
    return documented("openssl req", "security.md")
