"""A job of real processes, and the means to watch it and hold it at a step."""

import hashlib
import json
import os
import secrets
import signal
import sys
import threading
from contextlib import closing, suppress
from io import BytesIO
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
from safetensors import deserialize

from shoal.checkpoint import kept
from shoal.checkpoint.manifest import read_manifest
from shoal.checkpoint.weights import Weights
from shoal.cluster.net.access import Access
from shoal.cluster.peers import Peers
from shoal.cluster.store.interface import StoreError
from shoal.cluster.view import View
from shoal.cluster.watcher import Watcher
from shoal.errors import ShoalError
from shoal.files import location, names_if_any
from shoal.job.status import status
from shoal.job.stores import find_store
from shoal.process.settings import Settings
from tests.support.processes import ROOT, SHOAL, Process
from tests.support.waiting import wait_until

SCRIPT = ROOT / "tests/scripts/train.py"
FILE_SIZES = (0, 1, 10, 100, 1001)
RECORDS = sum(FILE_SIZES)
DAYS = (300, 2, 410, 64, 336)  # the same records, as a stream gets them
_MARK = "TEST_JOB"


def write_numbers(folder, sizes=FILE_SIZES):
    """Each record is its own number."""
    folder.mkdir(parents=True, exist_ok=True)
    start = 0
    for number, size in enumerate(sizes):
        (folder / f"part-{number}").write_text(
            "".join(f"{n}\n" for n in range(start, start + size))
        )
        start += size
    return folder


class Job:
    def __init__(self, folder, etcd=None, name=None, s3=None):
        """With `s3`, its folder and its data are there, and no two processes share a TMPDIR."""
        self.folder, self.etcd, self.name = Path(folder), etcd, name or secrets.token_hex(4)
        self.dir, self.data = self.folder / "job", write_numbers(self.folder / "data")
        self.options = {}  # for train.py
        self.environment = {_MARK: secrets.token_hex(8), "SHOAL_TOKEN": secrets.token_hex(16)}
        self.processes, self.s3, self._closed = [], s3, threading.Event()
        if s3:
            self.dir, self.environment = s3.new_prefix(), self.environment | s3.environment
            s3.system.put(f"{self.data}/", f"{self.dir}-data/", recursive=True)
            self.options["data"] = f"{self.dir}-data"

    def watch(self):
        """Make its data a stream, to which `deliver` adds."""
        self.arriving = location(f"{self.dir}-arriving")
        self.arriving.mkdir()
        self.options["stream"] = str(self.arriving)
        return self

    def deliver(self, day):
        first, folder = sum(DAYS[:day]), self.arriving / f"day-{day}"
        folder.mkdir()
        lines = "".join(f"{n}\n" for n in range(first, first + DAYS[day]))
        for name, text in {"_temporary": "", "part-00000": lines, "_SUCCESS": ""}.items():
            (folder / name).write_bytes(text.encode())

    def has_logged(self, segment):
        streams = location(str(self.dir)) / "streams"
        folders = (streams / name / "segments" for name in names_if_any(streams))
        return any(f"{segment:08d}.json" in names_if_any(folder) for folder in folders)

    def wait_logged(self, segment):
        wait_until(lambda: self.has_logged(segment), f"segment {segment} in the log")

    def deliver_all(self):
        """On a thread, and each day as a segment of its own, whatever happens to the job."""

        def run():
            for day in range(len(DAYS)):
                while not self._closed.wait(0.1):
                    with suppress(OSError):  # its bucket is away
                        if not day or self.has_logged(day):
                            self.deliver(day)
                            break

        threading.Thread(target=run, daemon=True).start()

    def wait_trained(self, files):
        return self.wait_status(
            f"{files} trained files",
            lambda s: s["stream"] and s["stream"]["files_trained"] == files,
        )

    def where(self):
        return ["--etcd", self.etcd.url, "--job", self.name] if self.etcd else ["--dir", self.dir]

    def spawn(self, name, arguments, **how):
        log = self.folder / f"{len(self.processes)}-{name}.log"
        # A launcher needs no short lease: it knows at once when a child dies.
        lease = {} if name in ("run", "python") else {"SHOAL_LEASE_TTL": 2}
        if self.s3 and self.etcd:
            (own := log.with_suffix(".tmp")).mkdir()
            lease["TMPDIR"] = own
        process = Process(arguments, log, environment=lease | self.environment, **how)
        process.role = name
        self.processes.append(process)
        return process

    def script(self, **options):
        return [SCRIPT, json.dumps({"folder": str(self.folder)} | self.options | options)]

    def master(self, pservers=1, *flags, **how):
        flags = [*self.where(), "--dir", self.dir, "--pservers", pservers, *flags]
        return self.spawn("master", ["master", *flags], **how)

    def pserver(self, *flags, **how):
        return self.spawn("pserver", ["pserver", *self.where(), *flags], **how)

    def trainer(self, *flags, options=None, **how):
        script = self.script(**options or {})
        return self.spawn("trainer", ["trainer", *self.where(), *flags, *script], **how)

    def start(self, pservers, trainers, *master_flags):
        """Returns (master, shards, trainers)."""
        return (
            self.master(pservers, *master_flags),
            [self.pserver() for _ in range(pservers)],
            [self.trainer() for _ in range(trainers)],
        )

    def run(self, *flags, script=None, host=None):
        arguments = ["run", *self.where(), "--dir", self.dir, *flags, *(script or self.script())]
        return self.spawn("run", arguments, command=[*(host.inside if host else ()), *SHOAL])

    def dashboard(self, *flags):
        """Returns the process, and its page's URL."""
        process = self.spawn("dashboard", ["dashboard", *self.where(), *flags], command=SHOAL)
        return process, process.page_url()

    def python(self, *arguments):
        self.environment["SHOAL_DIR"] = self.dir
        return self.spawn("python", arguments, command=[sys.executable])

    def command(self, name, *flags):
        process = self.spawn(name, [name, *self.where(), *flags])
        process.wait()
        return process

    def settings(self):
        """Those that a command gets."""
        where = {"etcd": self.etcd.url, "job": self.name} if self.etcd else {"dir": self.dir}
        with patch.dict(os.environ, {name: str(v) for name, v in self.environment.items()}):
            return Settings.load(where)

    def view(self):
        with closing(find_store(self.settings())) as store:
            return View(store.read())

    def status(self):
        settings = self.settings()
        with (
            closing(Watcher(find_store(settings))) as watcher,
            closing(Peers(watcher, Access(settings))) as peers,
        ):
            return status(watcher.refresh(), peers)

    def wait_status(self, what, condition):
        def check():
            with suppress(StoreError, ShoalError):
                return condition(report := self.status()) and report

        return wait_until(check, what)

    def member(self, role):
        """The one that the job uses."""
        view = self.view()
        return view.master if role == "master" else view.job.shards[0]

    def pids(self, role):
        return [member["pid"] for member in self.status()["members"] if member["role"] == role]

    def wait_gate(self, step, trainers=1):
        """Wait until trainers stand in a batch at or after this step, and return their pids."""

        def waiting():
            pids = [int(path.suffix[1:]) for path in self.folder.glob(f"at-{step}.*")]
            return len(pids) >= trainers and pids

        return wait_until(waiting, f"{trainers} trainers at step {step}")

    def start_together(self, trainers):
        """Hold the job at gate 0 until this many trainers are about to join it."""
        wait_until(lambda: len(list(self.folder.glob("ready.*"))) == trainers, "the trainers")
        self.wait_gate(0)
        self.open_gate(0)

    def wait_checkpoint(self, after=0):
        status = self.wait_status("a checkpoint", lambda status: status["checkpoint_step"] > after)
        return status["checkpoint_step"]

    def open_gate(self, step):
        (self.folder / f"open-{step}").touch()

    def kill_all(self):
        running = [process for process in self.processes if process.running]
        for process in running:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        return [process.wait() for process in running]

    def finish(self):
        """Every process that still runs must exit with 0. Returns the model's bytes."""
        for process in [process for process in self.processes if process.running]:
            assert process.wait() == 0, f"{process.log.name}:\n{process.output}"
        assert self.status()["state"] == "finished"
        self.check_nothing_left()
        return (self.dir / "model.safetensors").read_bytes()

    def counts(self):
        """The distinct numbers of times that records were applied, over all shards."""
        counters = [
            np.frombuffer(tensor["data"], np.float32)
            for name, tensor in deserialize((self.dir / "model.safetensors").read_bytes())
            if "counts" in name or name == "tally.weight"
        ]
        assert all(len(counter) == RECORDS for counter in counters), "a table lacks some rows"
        return {round(float(n), 3) for counter in counters for n in counter}

    def results(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("result.*"))]

    def log(self, name):
        """Its lines, without what depends on the clock."""
        lines = map(json.loads, (self.dir / name).read_bytes().splitlines())
        return [{key: value for key, value in line.items() if key != "seconds"} for line in lines]

    def story(self):
        """What a job with hooks has left beside its model. Every trainer must agree on it."""
        told = [
            {key: result[key] for key in ("history", "metrics", "epochs", "stop_reason")}
            | {"best": Path(result["best_path"]).name}
            for result in self.results()
        ]
        assert all(other == told[0] for other in told), told
        files = {}
        for name in kept.steps(self.dir):
            folder = self.dir / "checkpoints" / name
            manifest = read_manifest(folder)
            for averaged in {False, manifest.spec.HasField("averaging")}:
                Weights(folder, manifest, averaged).write_safetensors(file := BytesIO())
                files[name, averaged] = hashlib.sha256(file.getvalue()).hexdigest()
        return told[0] | {"kept": files} | {n: self.log(n) for n in ("loss.log", "validation.log")}

    def descendants(self):
        def marked(process):
            with suppress(psutil.Error):
                return process.environ().get(_MARK) == self.environment[_MARK]

        return [process for process in psutil.process_iter() if marked(process)]

    def check_nothing_left(self):
        wait_until(lambda: not self.descendants(), "the job's processes to end", timeout=10)
        assert not [path for path in self.folder.rglob("*") if path.is_socket()]
        assert not list(Path("/dev/shm").glob("*shoal*"))

    def logs(self):
        return "".join(f"--- {p.log.name}\n{p.output[-3000:]}" for p in self.processes)

    def close(self):
        self._closed.set()
        self.kill_all()
        for process in self.descendants():
            with suppress(psutil.Error):
                process.kill()
