"""One chaos run. It must be called inside a network namespace of its own."""

import signal
import threading
import time
from random import Random

import psutil

from shoal.process.exits import CRASHED, LEFT
from tests.chaos.hosts import HUB
from tests.support.faults import away
from tests.support.job import DAYS, Job
from tests.support.waiting import wait_until

ROLES = ("master", "pserver", "trainer")
EPOCHS = 8
SYNC = 4
_LEASE = 2


class Run:
    def __init__(self, seed, folder, etcd, hosts, s3, transport):
        self._random, self._hosts = Random(seed), hosts
        self.sync = seed % 2 == 0
        self.options = {
            "epochs": EPOCHS,
            "sync": SYNC if self.sync else None,
            "hooks": seed % 8 < 6,
            "tables": seed % 4 < 2,
        }
        self.fired, self._ended = [], set()
        self._pservers = self._random.randint(1, 3)
        # The job cannot end before the last fault: its trainers wait some steps short of the end.
        self._gate = 130 if self.sync else 520
        job = self.job = Job(folder, etcd, s3=None if (seed + seed // 8 + seed // 2) % 2 else s3)
        self.streams = seed % 3 == 2
        if self.streams:
            self.options["epochs"], self._gate = len(DAYS), 19 if self.sync else 66
            job.watch().deliver_all()
        elif seed % 8 == 2:
            self.options["local_steps"], self._gate = 3, 43
        seconds = 0.3 if self.streams else 0.06
        job.options |= self.options | {"gates": [self._gate], "batch_seconds": seconds}
        job.environment |= {"SHOAL_CHECKPOINT_INTERVAL": 0.5, "SHOAL_TASK_TIMEOUT": 5}
        job.environment |= {"SHOAL_GRACE_PERIOD": 6, "SHOAL_TRANSPORT": transport}

    def play(self):
        """Returns the model's bytes."""
        random, job = self._random, self.job
        for role, count in zip(ROLES, (2, self._pservers, random.randint(2, 3)), strict=True):
            for _ in range(count):
                self._start(role)
        faults = [self._kill, self._pause, self._partition, self._drain, self._lose_storage]
        faults += [self._kill_in_upload] * bool(job.s3)
        faults += random.choices(faults, k=random.randint(0, 2))
        roles = [*ROLES, *random.choices(ROLES, k=len(faults) - len(ROLES))]
        random.shuffle(faults)
        random.shuffle(roles)
        job.wait_status("the job to run", lambda status: status["state"] == "running")
        self.fired.append(self._sicken())  # first, while the others are not yet at the gate
        resized, resize_at = self._pservers % 3 + 1, random.randrange(len(faults))
        for number, (fault, role) in enumerate(zip(faults, roles, strict=True)):
            if self.options["tables"] and number == resize_at:
                self._resize(resized)
            time.sleep(random.random() * 1.5)  # often too short for the last recovery
            self.fired.append(fault(self._victim(role)))
        if self.options["tables"]:
            job.wait_status("the resize", lambda _: len(job.view().job.shards) == resized)
            self.fired.append(f"resize from {self._pservers} to {resized} shards")
        job.open_gate(self._gate)
        model = job.finish()
        statuses = [process.wait() for process in job.processes if process not in self._ended]
        assert not any(statuses), statuses
        return model

    def _start(self, role, **options):
        host, job = self._random.choice(self._hosts), self.job
        if role == "trainer":
            process = job.trainer(options=options, network=host.namespace)
        elif role == "pserver":
            process = job.pserver("--listen", host.address, network=host.namespace)
        else:
            process = job.master(self._pservers, "--listen", host.address, network=host.namespace)
        process.host = host
        return process

    def _resize(self, pservers):
        for _ in range(pservers - self._pservers):
            self._start("pserver")
        assert self.job.command("scale", "--pservers", pservers).wait() == 0

    def _victim(self, role):
        """One that the job is using, where there is one."""
        running = [p for p in self.job.processes if p.role == role and p.running]
        active = {m["pid"] for m in self.job.status()["members"] if not m["standby"]}
        return self._random.choice([p for p in running if p.pid in active] or running)

    def _kill(self, victim):
        victim.kill()
        self._ended.add(victim)
        self._start(victim.role)
        return f"SIGKILL {victim.role}"

    def _drain(self, victim):
        victims = [victim, *(self._victim(role) for role in ROLES if role != victim.role)]
        victims = victims[: self._random.randint(2, 3)]
        for each in victims:
            each.signal(signal.SIGTERM)
        for each in victims:
            assert each.wait() in (LEFT, -signal.SIGTERM)  # it may not have had a handler yet
            self._ended.add(each)
            self._start(each.role)
        return f"SIGTERM {' and '.join(each.role for each in victims)}"

    def _lose_storage(self, victim):
        """With the death of a process whose successor needs it."""
        job, role = self.job, "master" if victim.role == "trainer" else victim.role

        def started():
            ready = {int(path.suffix[1:]) for path in job.folder.glob("ready.*")}
            return all(p.pid in ready for p in job.processes if p.role == "trainer" and p.running)

        def complaints():
            masters = (process for process in job.processes if process.role == "master")
            return sum(master.output.count("waiting for the storage") for master in masters)

        wait_until(started, "the trainers to have listed the data")
        job.wait_status("the job to run", lambda status: status["state"] == "running")
        before = complaints()
        with job.s3.away() if job.s3 else away(job.dir / "checkpoints", job.data):
            killed = self._kill(self._victim(role))
            wait_until(lambda: complaints() > before, "a master to miss the storage")
            time.sleep(self._random.random() * _LEASE)
        return f"{'the bucket' if job.s3 else 'storage'} away and {killed}"

    def _kill_in_upload(self, victim):
        """The request arrives after its sender's death, or never."""
        job, arrived, killed = self.job, threading.Event(), threading.Event()
        role = "master" if victim.role == "master" else "pserver"
        file = "manifest.json" if role == "master" else ".safetensors"
        outcome = self._random.choice([None, "drop"])

        def hold(method, path):
            if method == "PUT" and path.endswith(file) and not killed.is_set():
                arrived.set()
                killed.wait()
                return outcome
            return None

        job.s3.fault = hold
        try:
            # A job whose trainers have come to the gate takes no more checkpoints.
            wait_until(lambda: arrived.is_set() or self._at_gate(), "an upload")
            return self._kill(self._victim(role)) + " in an upload" * arrived.is_set()
        finally:
            killed.set()

    def _at_gate(self):
        return any(self.job.folder.glob(f"at-{self._gate}.*"))

    def _sicken(self):
        sick = self._start("trainer", sick=(how := self._random.choice(["raises", "nan"])))
        assert sick.wait() == CRASHED and "is put out of the job" in sick.output
        self._ended.add(sick)
        return f"a sick trainer ({how})"

    def _pause(self, victim):
        victim.signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(victim.pid).status() == "stopped", "it to stop")
        if outlast := self._random.random() < 0.7:
            self._start(victim.role)
            wait_until(lambda: victim.pid not in self.job.pids(victim.role), "its lease to end")
        time.sleep(self._random.random() * _LEASE / 2)
        victim.signal(signal.SIGCONT)
        return f"SIGSTOP {victim.role}" + " past its lease" * outlast

    def _partition(self, victim):
        host = victim.host
        peers = [other.address for other in self._hosts if other is not host]
        whom, addresses = self._random.choice(
            [("etcd", [HUB]), ("its peers", peers), ("everyone", [HUB, *peers])]
        )
        for address in addresses:
            host.block(address)
        assert not host.reaches(addresses[0]), "the partition did not take"
        time.sleep(self._random.random() * 2 * _LEASE)
        for address in addresses:
            host.unblock(address)
        wait_until(lambda: host.reaches(addresses[0]), "the partition to heal")
        return f"partition {victim.role} from {whom}"
