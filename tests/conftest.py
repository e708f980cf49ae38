import gc
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import pytest

from shoal.launch import children
from tests.chaos.hosts import HUB, isolated, make_hosts
from tests.deploy.tools import need, run
from tests.support.etcd import Etcd
from tests.support.job import Job
from tests.support.processes import ROOT, ForkedRole
from tests.support.s3 import S3, WEED, pointed_at

_ISOLATED = "TEST_ISOLATED"

os.environ["OMP_NUM_THREADS"] = "1"
# A shell starts background jobs with Ctrl-C ignored, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all of torch and numba


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A process cannot move all its threads to another network, so such a test starts anew there."""
    if not pyfuncitem.get_closest_marker("isolated") or _ISOLATED in os.environ:
        return None
    need("unshare", "nsenter", "ip", "mount")
    if subprocess.run(isolated(["--mount", "true"])).returncode:
        pytest.skip("this machine cannot make namespaces")
    # As the first process of its own, so that whatever it has started ends with it.
    own = ["--pid", "--fork", "--kill-child", "--mount-proc"]
    command = isolated([*own, "sh", "-c", '"$@"; exit', "sh", sys.executable, "-m", "pytest"])
    arguments = [pyfuncitem.nodeid, f"--basetemp={Path.cwd()}/inside", "-p", "no:cacheprovider"]
    done = run(*command, *arguments, cwd=ROOT, env={_ISOLATED: "1"})
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
    return True


@pytest.fixture
def hosts(tmp_path):
    """Three, for a test that is marked as isolated. They know each other's names."""
    made = make_hosts(3) if _ISOLATED in os.environ else []
    if made:
        names = {"127.0.0.1": "localhost", HUB: socket.gethostname()}
        names |= {host.address: host.name for host in made}
        (file := tmp_path / "hosts").write_text("".join(f"{a} {n}\n" for a, n in names.items()))
        subprocess.run(["mount", "--bind", file, "/etc/hosts"], check=True)
    return made


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("SHOAL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def forked_roles(monkeypatch):
    """For tests that train in their own process, and are not about how roles are started."""
    started = []

    def start(*arguments, **options):
        started.append(ForkedRole(*arguments, **options))
        return started[-1]

    stand_in = SimpleNamespace(**vars(subprocess) | {"Popen": start})
    monkeypatch.setattr(children, "subprocess", stand_in)
    yield
    assert None not in [role.returncode for role in started], "a process is left"
    print(Path("roles.log").read_text() if started else "")


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    server = Etcd(tmp_path_factory.mktemp("etcd")).start()
    yield server
    server.close()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not WEED:
        pytest.skip("no weed: run tests/install-deploy-tools.sh")
    with closing(S3(tmp_path_factory.mktemp("s3")).start()) as server:
        yield server


@pytest.fixture
def s3(s3_server):
    s3_server.fault = lambda method, path: None
    with pointed_at(s3_server.environment):
        yield s3_server


@pytest.fixture
def new_etcd(tmp_path):
    """Makes etcds that a test may harm. They are not started yet."""
    servers = []

    def make(**options):
        servers.append(Etcd(tmp_path / f"etcd-{len(servers)}", **options))
        return servers[-1]

    yield make
    for server in servers:
        server.close()


@pytest.fixture
def new_job(tmp_path, monkeypatch):
    jobs = []

    def make(etcd=None, name=None, ours=False, s3=None, **options):
        jobs.append(Job(tmp_path / f"job-{len(jobs)}", etcd, name, s3))
        jobs[-1].options |= options
        if ours:  # the test's own process takes part
            monkeypatch.setenv("SHOAL_TOKEN", jobs[-1].environment["SHOAL_TOKEN"])
        return jobs[-1]

    yield make
    for job in jobs:
        job.close()
        print(job.logs())


@pytest.fixture(scope="session")
def calm(tmp_path_factory):
    """The model's bytes after a sync job of train.py on one trainer and one shard, with no fault."""
    known = {}

    def run(sync, epochs=2, **more):
        if (key := (sync, epochs, *more.items())) not in known:
            job = Job(tmp_path_factory.mktemp("calm"))
            job.options = {"sync": sync, "epochs": epochs} | more
            try:
                job.start(1, 1)
                known[key] = job.finish()
            finally:
                job.close()
        return known[key]

    return run


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public datasets are not here; point TEST_DATA at their folder")
    return folder
