import json
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.examples.test_deepfm import deepfm
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

ROWS = ["\t".join([*["1"] * 13, *[category] * 26]) for category in "ab"]


@pytest.mark.slow
def test_its_answers_follow_the_job():
    def ask(rows=ROWS):
        body, headers = json.dumps({"rows": rows}).encode(), {"Content-Type": "application/json"}
        with suppress(ConnectionError, URLError):
            try:
                request = Request(f"http://127.0.0.1:{port}/predict", body, headers)
                return json.load(build_opener(ProxyHandler({})).open(request))
            except HTTPError as error:
                return {"status": error.code}
        return {}

    pytest.importorskip("fastapi")
    Path("rows.tsv").write_text(f"0\t{ROWS[0]}\n1\t{ROWS[1]}\n" * 50)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = subprocess.Popen(
        [sys.executable, ROOT / "examples/serve.py", "--dir=job", f"--port={port}"]
    )
    try:
        wait_until(lambda: ask() == {"status": 503}, "the server")
        deepfm("", "--data=rows.tsv", "--no-auc", "--batch-size=10", "--epochs=3")
        wait_until(lambda: ask().get("step") == 24, "the job's last step")
        low, high = ask()["probabilities"]
        assert low < 0.2 and high > 0.8
        assert ask(["1\t2"]) == ask([]) == {"status": 422}
    finally:
        server.kill()
        server.wait()
