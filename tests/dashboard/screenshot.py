"""Takes the README's picture of the page, from a job that loses a trainer, a shard and a master."""

import argparse
import math
import os
import signal
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.browser import expect, new_page
from tests.support.job import Job
from tests.support.processes import ROOT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="click logs, for examples/deepfm.py")
    script = [ROOT / "examples/deepfm.py", "--data", parser.parse_args().data.resolve()]
    with tempfile.TemporaryDirectory() as folder, closing(Job(folder)) as job:
        job.dir = job.folder / "clicks"
        flags = ["--trainers", 2, "--pservers", 2, "--checkpoint-interval", 15, "--dashboard"]
        script += ["--epochs", 3, "--batch-size", 16, "--min-count", 8]
        url = job.run(*flags, script=script).page_url()

        def reach(share):
            job.wait_status(
                f"{share:.0%} of the job",
                lambda s: (
                    s["state"] == "running" and s["step"] > share * (s["total_steps"] or math.inf)
                ),
            )

        with new_page(device_scale_factor=1.5) as page:
            page.goto(url)
            for share, role in {0.15: "trainer", 0.4: "pserver", 0.55: "master"}.items():
                reach(share)
                os.kill(job.pids(role)[0], signal.SIGKILL)
            reach(0.85)
            expect(page.locator("#failures")).to_contain_text("3 recoveries")
            page.screenshot(path=ROOT / "docs/dashboard.png")


if __name__ == "__main__":
    main()
