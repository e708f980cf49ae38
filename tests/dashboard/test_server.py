import json
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from shoal.dashboard import answers
from shoal.dashboard.figures import Figures
from tests.support.processes import SHOAL


def get(url, path, method="GET", **headers):
    with closing(HTTPConnection("127.0.0.1", urlsplit(url).port)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


def test_the_page_needs_its_host_and_beyond_loopback_a_key_made_from_the_token(new_job):
    job = new_job()
    job.start(1, 1)
    job.finish()
    _, url = job.dashboard()
    assert json.loads(get(url, "/figures")[1])["health"]["state"] == "finished"
    assert get(url, "/figures", Host="localhost:8000")[0] == 200  # as through `ssh -L`
    assert get(url, "/figures", Host="evil.example")[0] == 400
    assert get(url, "/figures", "POST")[0] == 405

    anywhere = ["--listen", "0.0.0.0", "--advertise", "127.0.0.1"]
    _, url = job.dashboard(*anywhere)
    assert job.environment.pop("SHOAL_TOKEN") not in url
    queries = ["", "key=wrong", "key=%FF", urlsplit(url).query]
    for path in ("/", "/figures"):
        assert [get(url, f"{path}?{query}")[0] for query in queries] == [403, 403, 403, 200]
    refused = job.command("dashboard", *anywhere)
    assert (refused.wait(), "needs the job's token" in refused.output) == (2, True)


def test_the_folder_tells_of_a_job_whose_etcd_is_gone(new_job, new_etcd):
    job = new_job(etcd := new_etcd().start(), gates=[100])
    job.start(1, 1)
    job.wait_gate(100)
    job.open_gate(100)
    job.finish()
    etcd.close()
    job.etcd = None
    figures = Figures(job.settings()).read("")
    assert (figures["health"]["state"], figures["step"], figures["caveat"]) == ("finished", 140, "")
    assert figures["learning"]["curves"][0]["steps"][-1] == 140
    assert figures["timeline"]["seconds"]["useful"] > 0


def test_the_slowest_trainer_is_the_one_that_the_others_wait_for():
    def trainer(pid, compute):
        seconds = {"data": 0, "compute": compute, "network": 0, "shard": 0, "waiting": 9 - compute}
        facts = {"role": "trainer", "id": pid, "host": "h", "pid": pid, "bottleneck": "compute"}
        return facts | {"batch_seconds": seconds}

    status = dict.fromkeys(["samples_per_second", "batch_seconds", "bottleneck"])
    speed = answers.speed(status | {"members": [trainer(1, 2), trainer(2, 9), trainer(3, 1)]})
    assert [speed["slowest"][key] for key in ("pid", "seconds", "median_seconds")] == [2, 9, 2]


def test_a_folder_with_no_job_is_refused():
    done = subprocess.run([*SHOAL, "dashboard", "--dir", "."], capture_output=True, text=True)
    assert (done.returncode, "holds no job" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("module", "flags", "extra"),
    [("plotly", "--dashboard", "dashboard"), ("ray", "--ray=auto", "ray")],
)
def test_a_missing_extra_is_named(module, flags, extra):
    code = f"import sys; sys.modules[{module!r}] = None; from shoal.cli.app import main; main()"
    command = [sys.executable, "-c", code, "run", flags, __file__]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, f'pip install ".[{extra}]"' in done.stderr) == (2, True)
