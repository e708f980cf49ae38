import os
import re
import shutil
from dataclasses import replace

import pytest

from tests.deploy import image as images
from tests.deploy import scenarios
from tests.deploy.cluster import play
from tests.deploy.definitions import from_compose
from tests.deploy.tools import need
from tests.support.processes import ROOT


def test_the_image_has_the_versions_that_are_tested():
    pins = re.findall(r"^\S+==\S+", (ROOT / "deploy/requirements.txt").read_text(), re.M)
    arguments = dict(rest.split("=") for word, rest in images.instructions() if word == "ARG")
    pins.append(f"torch=={arguments['TORCH_VERSION']}")
    assert set(pins) <= set((ROOT / "requirements-dev.txt").read_text().splitlines())


@pytest.mark.slow
@pytest.mark.image
@pytest.mark.timeout(1500)
def test_the_dockerfile_s_steps_make_an_image_that_runs_the_compose_job(tmp_path, request):
    need("debootstrap", "micromamba")
    if os.geteuid():
        pytest.skip("only root can set up a Debian in a folder")
    (app := tmp_path / "app").mkdir()
    containers = from_compose(tmp_path / "volumes", PWD=str(app))
    request.addfinalizer(lambda: shutil.rmtree(tmp_path / "build"))  # gigabytes
    image = images.build(tmp_path / "build")
    root = replace(image, user="root")
    root.run("python -c 'import torch; assert torch.version.cuda is None'", {})

    play(scenarios.demo_and_kernels, containers, tmp_path, image.start)

    assert (tmp_path / "volumes/jobs/job/model.safetensors").stat().st_uid == 10001
    for log in (tmp_path / "logs").glob("*-pserver"):
        assert "[cache] data loaded" in log.read_text()
    assert not [log for log in (tmp_path / "logs").iterdir() if "data saved" in log.read_text()]
