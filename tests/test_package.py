"""Shoal installs from a wheel and from git, and then needs nothing of the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.processes import ROOT


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_wheel(checkout):
    call(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", checkout
    )  # via the sdist
    (wheel,) = Path("dist").glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"shoal"}
    assert "shoal/py.typed" in names
    return wheel


def from_git(checkout):
    for step in (
        "init",
        "add -A",
        "-c user.name=test -c user.email=test@example.com commit -m all",
    ):
        call("git", *step.split(), cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", [from_wheel, pytest.param(from_git, marks=pytest.mark.slow)])
def test_an_install_runs_the_housing_example_with_the_checkout_gone(tmp_path, source):
    checkout = tmp_path / "checkout"
    left_out = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "shoal-runs")
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=left_out)
    shutil.copy(ROOT / "examples/housing.py", ".")
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    # It borrows torch and the rest from here. That does not bring this checkout's editable install.
    (site,) = Path("env/lib").glob("*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = ["env/bin/python", "-m", "pip", "install", "--ignore-installed", "--no-build-isolation"]
    call(*pip, "--no-deps", source(checkout))
    shutil.rmtree(checkout)

    features = np.random.default_rng(0).standard_normal((200, 13))
    np.savetxt("housing.data", np.column_stack([features, features.sum(1) + 20]))
    environment = os.environ | {"PYTHONPATH": ""}
    where = call("env/bin/python", "-c", "import shoal; print(shoal.__file__)", env=environment)
    assert where.startswith(str(tmp_path))
    output = call("env/bin/shoal", "run", "housing.py", "housing.data", env=environment)
    assert "training MSE 0.00" in output
