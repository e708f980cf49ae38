"""The systems whose throughput is compared, and how to measure one of them once."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.common import BATCH

ROOT = Path(__file__).parents[2]
_PEERS = ROOT / ".tools" / "peers"
_PATIENCE_SECONDS, _DYING_SECONDS = 600, 20

LIMIT, ALONE = "no communication", "one torch process"
RPC, RPC_TCP, DDP = "torch RPC", "torch RPC, TCP", "torch DDP"
RAY, TENSORFLOW = "Ray", "TensorFlow"
PADDLE, PADDLE_FRESH = "Paddle Fleet", "Paddle Fleet, an update a batch"
FBGEMM, TORCHREC = "FBGEMM, one process", "TorchRec"
ASYNC, TCP, GRPC = "Shoal async", "Shoal async, TCP", "Shoal async, gRPC"
SAVING, SYNC = "Shoal async, a checkpoint every 2 s", "Shoal sync"
LOCAL = "Shoal sync, 32 local steps"
OURS = ASYNC, SAVING, TCP, GRPC, SYNC, LOCAL


class System(NamedTuple):
    arguments: list[str]  # Python's
    variables: dict[str, str]
    venv: str | None = None  # of an optional peer
    workloads: Collection[str] = BATCH

    @property
    def python(self):
        return _PEERS / self.venv / "bin" / "python" if self.venv else sys.executable

    @property
    def installed(self):
        return not self.venv or (_PEERS / self.venv / "ready").exists()


def _peer(name, *flags, venv=None, workloads=("tiny", "dense", "sparse"), **variables):
    return System(["-m", f"benchmarks.peers.{name}", *flags], variables, venv, workloads)


def _shoal(*flags, **variables):
    return System(["-m", "shoal", "run", "--trainers=2", "benchmarks/job.py", *flags], variables)


SYSTEMS = {
    LIMIT: _peer("ceiling", workloads=BATCH),
    ALONE: _peer("torch_alone"),
    RPC: _peer("torch_rpc"),
    RPC_TCP: _peer("torch_rpc", PEER_TCP="1"),
    DDP: _peer("torch_ddp"),
    ASYNC: _shoal(),
    SAVING: _shoal(SHOAL_CHECKPOINT_INTERVAL="2"),
    TCP: _shoal(SHOAL_TRANSPORT="tcp"),
    GRPC: _shoal(SHOAL_TRANSPORT="grpc"),
    SYNC: _shoal("--sync"),
    LOCAL: _shoal("--sync", "--local-steps=32")._replace(workloads=["tiny", "dense"]),
    RAY: _peer("ray_actor", venv="ray"),
    TENSORFLOW: _peer("tf_strategy", venv="tensorflow"),
    PADDLE: _peer("paddle_fleet", venv="paddle"),
    PADDLE_FRESH: _peer("paddle_fleet", "--fresh", venv="paddle"),
    FBGEMM: _peer("fbgemm_alone", venv="torchrec", workloads=["tables"]),
    TORCHREC: _peer("torchrec_ranks", venv="torchrec", workloads=["tables"]),
}


def measure(name, workload, seconds, device="cpu"):
    """What the system reports. It is then killed, since its orderly end would only take time."""
    system = SYSTEMS[name]
    with tempfile.TemporaryDirectory() as folder:
        variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), "TMPDIR": folder}
        process = subprocess.Popen(
            [
                system.python,
                *system.arguments,
                workload,
                f"--seconds={seconds}",
                f"--device={device}",
            ],
            env=os.environ | system.variables | variables | {"SHOAL_DIR": f"{folder}/job"},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )

        def kill():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        watchdog, said = threading.Timer(seconds + _PATIENCE_SECONDS, kill), []
        watchdog.start()
        try:
            for line in process.stdout:
                if (start := line.find('{"peer"')) >= 0:
                    return json.JSONDecoder().raw_decode(line, start)[0]
                said.append(line)
        finally:
            watchdog.cancel()
            kill()
            try:  # until the last of them is gone, or it would slow the next
                process.communicate(timeout=_DYING_SECONDS)
            except subprocess.TimeoutExpired:
                print(f"A process of {name} is still there after SIGKILL.", file=sys.stderr)
    sys.exit(f"{name} gave no figure for {workload}:\n{''.join(said)}")
