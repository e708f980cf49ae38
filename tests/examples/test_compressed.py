"""The examples keep their quality bounds under compression."""

import re

import pytest

from tests.support.processes import ROOT

# Its arguments, what it prints, and the bounds of that.
EXAMPLES = {
    "digits": ("--data {tmp}/digits", "test accuracy", 0.95, 1),
    "housing": ("{data}/housing/housing.data", "training MSE", 0, 24),
    "deepfm": (
        "--data {data}/criteo/criteo_kaggle.tsv --batches-per-step 2",
        "best test AUC",
        0.74,
        1,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["bf16", "fp16"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_quality(new_job, real_data, tmp_path, example, compression):
    flags, name, least, most = EXAMPLES[example]
    script = [ROOT / "tests/scripts/compressed.py", compression, ROOT / f"examples/{example}.py"]
    script += [flag.format(data=real_data, tmp=tmp_path) for flag in flags.split()]
    run = new_job().run("--transport", "grpc", script=script)
    assert run.wait(280) == 0
    print(found := re.search(f"{name} [0-9.]+", run.output)[0])
    assert least <= float(found.split()[-1]) <= most
