"""A real Slurm: its controller here, and a node on each of some hosts."""

import os
import secrets
import socket
import subprocess
from pathlib import Path

from tests.deploy.tools import PATH, call, run
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

PROGRAMS = ("slurmctld", "slurmd", "slurmstepd", "sbatch", "srun", "scontrol", "squeue", "munged")


class Slurm:
    """For an isolated test, with which its processes end."""

    def __init__(self, folder, hosts):
        folder.mkdir()
        (key := folder / "munge.key").write_bytes(secrets.token_bytes(64))
        key.chmod(0o600)
        munge = f"/tmp/munge-{secrets.token_hex(4)}"  # a socket's path must be short
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": socket.gethostname().partition(".")[0],
            "SlurmUser": "root",
            "AuthInfo": f"socket={munge},cred_expire=10",  # a requeued job waits that long
            "StateSaveLocation": folder,
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "SlurmdSpoolDir": "/tmp/slurmd-%n",
            "ProctrackType": "proctrack/linuxproc",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
            "SelectType": "select/cons_tres",
            "SlurmdParameters": "config_overrides",
            "NodeName": f"{','.join(host.name for host in hosts)} CPUs=2",
            "PartitionName": "all Nodes=ALL Default=YES",
        }
        for plugins in ROOT.glob(".tools/debian/slurmctld/usr/lib/*/slurm-wlm"):
            settings["PluginDir"] = plugins
        (file := folder / "slurm.conf").write_text(
            "".join(f"{k}={v}\n" for k, v in settings.items())
        )
        self.environment, self._folder = {"SLURM_CONF": str(file), "PATH": PATH}, folder
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        self._start("munged", "--foreground", "--force", f"--socket={munge}", *files)
        wait_until(Path(munge).exists, "munged")
        self._start("slurmctld", "-D")
        stepd = call("which", "slurmstepd").strip()
        for host in hosts:
            self._start(*host.inside, "slurmd", "-D", "-d", stepd)
        wait_until(lambda: self._show("nodes").count("State=IDLE ") == len(hosts), "the nodes")

    def call(self, *command, env={}, **options):  # noqa: B006
        return call(*map(str, command), env=self.environment | env, **options).strip()

    def wait_ended(self, job):
        """Return what Slurm says of it."""
        wait_until(lambda: not self.call("squeue", "--noheader"), "the Slurm job to end", 150)
        return self._show("job", job)

    def _show(self, *what):
        return run("scontrol", "show", *what, env=self.environment).stdout

    def _start(self, *command):
        with (self._folder / "daemons.log").open("ab") as log:
            subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | self.environment)
