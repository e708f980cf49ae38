"""A real API server and Job controller. There is no node, so the tests say how each pod ends."""

import json
import secrets
import subprocess
from contextlib import ExitStack, closing

import pytest

from tests.deploy.definitions import COMPONENT, ROLES, VARIANTS, Manifests
from tests.deploy.tools import PATH, call, documented, need, run
from tests.support.etcd import Etcd, free_port
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    """The text of a kubeconfig."""
    need("kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
    folder, port, token = tmp_path_factory.mktemp("kubernetes"), free_port(), secrets.token_hex(16)
    call("openssl", "genrsa", "-out", folder / "accounts.key")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(folder / "apiserver.crt"),
    }
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (path := folder / "config").write_text(json.dumps(config))
    with ExitStack() as cleanup:

        def start(program, flags):
            command = [program, *(f"--{name}={value}" for name, value in flags.items())]
            log = cleanup.enter_context((folder / f"{program}.log").open("w"))
            process = subprocess.Popen(command, stderr=log, env={"PATH": PATH})
            cleanup.enter_context(process)
            cleanup.callback(process.kill)

        etcd = cleanup.enter_context(closing(Etcd(folder / "etcd"))).start()
        flags = {
            "etcd-servers": etcd.url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": folder,
            "token-auth-file": folder / "tokens.csv",
            "service-cluster-ip-range": "10.96.0.0/24",
            "service-account-issuer": "test",
            "service-account-key-file": folder / "accounts.key",
            "service-account-signing-key-file": folder / "accounts.key",
        }
        start("kube-apiserver", flags)
        ready = ["kubectl", "--kubeconfig", path, "get", "--raw", "/readyz"]
        wait_until(lambda: run(*ready).returncode == 0, "the API server")
        controllers = "job,deployment,replicaset,statefulset,serviceaccount,garbagecollector"
        flags = {"controllers": controllers, "leader-elect": "false", "secure-port": 0}
        start("kube-controller-manager", flags | {"kubeconfig": path})
        yield path.read_text()


class Namespace:
    """Made, with its token, by the doc page's commands."""

    def __init__(self, config):
        self._env = {"KUBECONFIG": str(config), "KUBECACHEDIR": str(config.with_name("cache"))}
        name = f"shoal-{secrets.token_hex(4)}"
        self.shell(documented("create namespace").replace("shoal", name))
        self.shell(documented("create secret generic shoal-token"))
        wait_until(lambda: self.get("serviceaccounts"), "the default account")

    def shell(self, script):
        """Lines that need a running container are left out."""
        lines = [line for line in script.splitlines() if "kubectl exec" not in line]
        return call("sh", "-ec", "\n".join(lines), env=self._env, cwd=ROOT)

    def kubectl(self, *arguments, **options):
        return call("kubectl", *arguments, env=self._env, **options)

    def apply(self, text):
        command = ["kubectl", "apply", "--validate=strict", "--warnings-as-errors", "-f", "-"]
        return run(*command, input=text, env=self._env)

    def get(self, kind, role=None):
        which = ["-l", f"{COMPONENT}={role}"] if role else []
        return json.loads(self.kubectl("get", kind, *which, "-o", "json"))["items"]

    def wait_pods(self, role, count):
        def waiting():
            pods = [pod for pod in self.get("pods", role) if pod["status"]["phase"] == "Pending"]
            return len(pods) == count and [pod["metadata"]["name"] for pod in pods]

        return wait_until(waiting, f"{count} pods of {role}")

    def end(self, pod, code, preempted=False):
        state = {"terminated": {"exitCode": code}}
        status = {
            "phase": "Failed" if code else "Succeeded",
            "conditions": [{"type": "DisruptionTarget", "status": "True"}] * preempted,
            "containerStatuses": [{"name": "main", "state": state}],
        }
        patch = json.dumps({"status": status})
        self.kubectl("patch", "pod", pod, "--subresource=status", "--type=merge", "-p", patch)

    def status(self, role):
        return self.get("jobs", role)[0]["status"]

    def wait_job(self, role, condition):
        def reached():
            return [c for c in self.status(role).get("conditions", []) if c["type"] == condition]

        return wait_until(reached, f"the Job of {role} to be {condition}")[0]


@pytest.fixture
def namespace(control_plane, tmp_path):
    (tmp_path / "config").write_text(control_plane)
    return Namespace(tmp_path / "config")


@pytest.fixture
def demo(namespace):
    namespace.shell(documented("apply -k"))
    return namespace


@pytest.mark.parametrize("name", VARIANTS)
def test_a_restricted_namespace_admits_the_manifests_and_their_pods(namespace, name):
    manifests = Manifests(name)
    done = namespace.apply(manifests.text)
    assert (done.returncode, done.stderr) == (0, "")
    # The level is enforced on pods alone, so only a pod that exists has passed it.
    for role, workload in manifests.workloads.items():
        namespace.wait_pods(role, workload["spec"].get("parallelism", 1))


def test_the_namespace_refuses_a_pod_that_may_gain_privileges(namespace):
    pod = (manifests := Manifests("base")).pod("master")
    manifests.main("master")["securityContext"]["allowPrivilegeEscalation"] = True
    bare = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "bare"}, "spec": pod}
    assert 'violates PodSecurity "restricted' in namespace.apply(json.dumps(bare)).stderr


def test_preempted_pods_are_replaced_for_free_and_the_jobs_complete(demo):
    counts = dict(zip(ROLES, (2, 3, 2), strict=True))
    demo.end(demo.wait_pods("master", 2)[0], 1, preempted=True)
    demo.end(demo.wait_pods("pserver", 3)[0], 137, preempted=True)
    demo.end(demo.wait_pods("trainer", 2)[0], 143)
    for role, count in counts.items():
        for pod in demo.wait_pods(role, count):
            demo.end(pod, 0)
        demo.wait_job(role, "Complete")
        assert len(demo.get("pods", role)) == count + 1
        assert "failed" not in demo.status(role)


def test_a_failed_master_and_bad_input_are_final_and_a_crash_is_counted(demo):
    demo.end(demo.wait_pods("master", 2)[0], 1)
    demo.end(demo.wait_pods("pserver", 3)[0], 1)
    demo.end(demo.wait_pods("trainer", 2)[0], 2)
    for role in ("master", "trainer"):
        assert demo.wait_job(role, "Failed")["reason"] == "PodFailurePolicy"
    demo.wait_pods("pserver", 3)
    assert demo.status("pserver")["failed"] == 1


def test_the_documented_scaling_and_running_again(demo):
    demo.shell(documented("kubectl patch job"))
    demo.wait_pods("trainer", 8)
    first = demo.wait_pods("pserver", 5)
    demo.shell(documented("kubectl delete jobs"))
    assert not set(first) & set(demo.wait_pods("pserver", 3))
