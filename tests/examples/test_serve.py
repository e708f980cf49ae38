"""The README's example of a stream: day folders arrive, and a server's answers follow."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.processes import ROOT
from tests.support.waiting import wait_until

ROWS = ["\t".join([*["1"] * 13, *[category] * 26]) for category in "ab"]


def post(port, rows=ROWS):
    body, headers = json.dumps({"rows": rows}).encode(), {"Content-Type": "application/json"}
    with suppress(ConnectionError, URLError):
        try:
            request = Request(f"http://127.0.0.1:{port}/predict", body, headers)
            return json.load(build_opener(ProxyHandler({})).open(request))
        except HTTPError as error:
            return {"status": error.code}
    return {}


def arrive(day, text):
    (folder := Path("days", day)).mkdir(parents=True)
    (folder / "clicks.tsv").write_text(text)


@pytest.mark.slow
def test_its_answers_follow_the_days_through_a_kill(new_job):
    pytest.importorskip("fastapi")
    job = new_job()
    with socket.create_server(("127.0.0.1", 0)) as free:
        ask = partial(post, port := free.getsockname()[1])
    serve = [sys.executable, ROOT / "examples/serve.py", f"--dir={job.dir}", f"--port={port}"]
    server = subprocess.Popen(serve)
    try:
        wait_until(lambda: ask() == {"status": 503}, "the server")
        arrive("1", f"0\t{ROWS[0]}\n1\t{ROWS[1]}\n" * 120)
        script = [
            ROOT / "examples/deepfm.py",
            f"--watch={Path('days').resolve()}",
            "--batch-size=10",
        ]
        run = job.run("--checkpoint-interval=1", script=script)
        wait_until(lambda: ask().get("step") == 24, "the first day")
        low, high = ask()["probabilities"]
        assert low < 0.2 and high > 0.8

        os.kill(job.pids("pserver")[0], signal.SIGKILL)
        arrive("2", "1\ttoo few cells\n")
        arrive("3", f"1\t{ROWS[0]}\n0\t{ROWS[1]}\n" * 500)
        wait_until(lambda: ask().get("step") == 124, "the third day")
        high, low = ask()["probabilities"]
        assert low < 0.2 and high > 0.8
        assert ask(["1\t2"]) == ask([]) == {"status": 422}
        job.command("stop")
        job.finish()
        assert "killed by SIGKILL" in run.output and "sets a file aside" in run.output
        assert all(line["metrics"]["train_auc"] > 0.5 for line in job.log("segments.log"))
    finally:
        server.kill()
        server.wait()
