"""Runs real jobs under random faults. Half are sync, half in a bucket, and a third streams."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

from tests.chaos.hosts import HUB, isolated, make_hosts
from tests.chaos.run import EPOCHS, Run
from tests.support.etcd import Etcd
from tests.support.job import Job
from tests.support.s3 import S3, pointed_at


@cache
def calm(folder, streams, **options):
    """The model's bytes and the job's story, from a run with no fault."""
    with closing(Job(folder / "-".join(["calm", *map(str, options.values())]))) as job:
        job.options = options
        if streams:
            job.watch().deliver_all()
        job.start(1, 1)
        return job.finish(), job.story() if options["hooks"] else None


def check(run, folder):
    """What went wrong, or None."""
    try:
        model = run.play()
        assert run.job.counts() == {1 if run.streams else EPOCHS}, (
            f"records counted {run.job.counts()} times"
        )
        calm_model, calm_story = calm(folder, run.streams, **run.options)
        assert not run.sync or model == calm_model, "the bytes differ from the calm run's"
        if run.options["hooks"]:
            story = run.job.story()
            # The order of async batches shows in the losses, and in checkpoints within an epoch.
            for key in story if run.sync else ("history", "validation.log"):
                assert story[key] == calm_story[key], f"{key} differs from the calm run's"
    except AssertionError as error:
        return f"{error}; its logs are in {run.job.folder}"
    finally:
        run.job.close()
    shutil.rmtree(run.job.folder)
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--transport", choices=["auto", "tcp", "grpc"], default="auto")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.isolated:
        if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
            sys.exit(
                f"Chaos runs need Linux with {', '.join(missing)}: install util-linux and iproute2."
            )
        command = isolated([sys.executable, "-m", "tests.chaos", "--isolated", *sys.argv[1:]])
        os.execvpe(command[0], command, os.environ | {"OMP_NUM_THREADS": "1"})

    folder, failures = Path(tempfile.mkdtemp(prefix="chaos-")), 0
    with ExitStack() as cleanup:
        hosts = [cleanup.enter_context(closing(host)) for host in make_hosts(3)]
        etcd = cleanup.enter_context(closing(Etcd(folder / "etcd", host=HUB))).start()
        s3 = cleanup.enter_context(closing(S3(folder / "s3", HUB).start()))
        cleanup.enter_context(pointed_at(s3.environment))
        for seed in range(args.first, args.first + args.runs):
            run = Run(seed, folder / f"seed-{seed}", etcd, hosts, s3, args.transport)
            start = time.monotonic()
            failure = check(run, folder)
            failures += bool(failure)
            verdict = "same bytes" if run.sync else "each record once an epoch"
            print(
                f"seed {seed}: {f'FAILED: {failure}' if failure else verdict} "
                f"({time.monotonic() - start:.0f} s) after {', '.join(run.fired)}",
                flush=True,
            )
    if not failures:
        shutil.rmtree(folder)
    print(f"{args.runs - failures} passed, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
