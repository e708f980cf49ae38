"""The rendered manifests: against the schema, against one another, and run as processes."""

from dataclasses import fields
from pathlib import Path

import pytest
from kubernetes_validate import ValidationError, validate

from shoal.process import exits
from shoal.process.settings import Settings, variable
from tests.deploy import scenarios
from tests.deploy.cluster import play
from tests.deploy.definitions import ROLES, VARIANTS, Manifests, from_compose
from tests.deploy.tools import call, certificate_recipe, need

OLDEST = "1.31"
SERVERS = ("master", "pserver")


@pytest.fixture(scope="module", params=VARIANTS)
def manifests(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("manifests"))
        return Manifests(request.param)


def port(address):
    return int(address.rpartition(":")[2])


def test_they_validate_strictly(manifests):
    assert manifests.workloads.keys() >= {*ROLES, "console"}
    assert not manifests.of("Secret")
    for item in manifests.objects:
        validate(item, OLDEST, strict=True)


def test_the_validator_refuses_a_misspelt_field():
    job = Manifests("base").workloads["master"]
    job["spec"]["backOffLimit"] = 1
    with pytest.raises(ValidationError, match="backOffLimit"):
        validate(job, OLDEST, strict=True)


def test_selectors_find_their_pods(manifests):
    for role, workload in manifests.workloads.items():
        if workload["kind"] != "Job":
            assert manifests.selected(workload["spec"]["selector"]) == {role}
    for service in manifests.of("Service"):
        (role,) = manifests.selected({"matchLabels": service["spec"]["selector"]})
        (forward,) = service["spec"]["ports"]
        assert manifests.ports(role)[forward["targetPort"]] == forward["port"]
        url = manifests.environment("master")["SHOAL_ETCD"]
        assert url.endswith(f"://{service['metadata']['name']}:{forward['port']}")


def test_the_network_policies_open_just_the_ports_that_are_called(manifests):
    everyone, closed, opened = set(manifests.workloads), set(), set()
    for policy in manifests.of("NetworkPolicy"):
        assert policy["spec"]["policyTypes"] == ["Ingress"]
        targets = manifests.selected(policy["spec"]["podSelector"])
        assert targets
        closed |= targets
        for rule in policy["spec"].get("ingress", []):
            (peer,) = rule["from"]
            inside = "namespaceSelector" not in peer
            assert not inside or manifests.selected(peer["podSelector"]) == everyone
            opened |= {(role, one["port"], inside) for role in targets for one in rule["ports"]}
    called = {(role, manifests.ports(role)["grpc"], True) for role in SERVERS}
    called |= {(role, manifests.ports(role)["metrics"], False) for role in SERVERS}
    called.add(("pserver", manifests.ports("pserver")["tcp-lane"], True))
    if "etcd" in everyone:
        called.add(("etcd", manifests.ports("etcd")["client"], True))
    assert (closed, opened) == (everyone, called)


def test_ports_and_probes_agree_with_the_settings(manifests):
    lane = manifests.environment("pserver")["SHOAL_TCP_PORT"]
    assert manifests.ports("pserver")["tcp-lane"] == int(lane)
    for role in SERVERS:
        settings, ports = manifests.environment(role), manifests.ports(role)
        assert ports["grpc"] == port(settings["SHOAL_LISTEN"])
        assert ports["metrics"] == port(settings["SHOAL_METRICS"])
        if "SHOAL_TLS_CA" in settings:
            assert manifests.probes(role) == [{"exec": {"command": ["shoal", "health"]}}]
        else:
            assert manifests.probes(role) == [{"grpc": {"port": ports["grpc"]}}]


def test_settings_are_shoal_s_and_their_files_are_mounted(manifests):
    known = {variable(setting.name) for setting in fields(Settings)}
    for role in (*ROLES, "console"):
        settings = {n: v for n, v in manifests.environment(role).items() if n.startswith("SHOAL_")}
        assert settings.keys() <= known
        mounts = {m["mountPath"]: m["name"] for m in manifests.main(role)["volumeMounts"]}
        assert set(mounts.values()) == {volume["name"] for volume in manifests.pod(role)["volumes"]}
        for path in (value for value in settings.values() if value.startswith("/")):
            assert str(Path(path).parent) in mounts
    pods = [manifests.workloads[role]["spec"]["parallelism"] for role in ("master", "pserver")]
    assert pods == [2, int(settings["SHOAL_PSERVERS"]) + 1], "one of each stands by"


def test_every_pod_is_confined_and_has_time_to_leave(manifests):
    for role in manifests.workloads:
        assert manifests.pod(role)["securityContext"]["runAsNonRoot"]
        assert manifests.main(role)["securityContext"]["readOnlyRootFilesystem"]
        assert manifests.main(role)["resources"]["requests"].keys() >= {"cpu", "memory"}
    for role in ROLES:
        assert manifests.pod(role)["terminationGracePeriodSeconds"] > Settings.grace_period


def test_failure_policies_know_shoal_s_exit_statuses():
    for role in ROLES:
        rules = Manifests("base").workloads[role]["spec"]["podFailurePolicy"]["rules"]
        actions = {
            status: rule["action"]
            for rule in rules
            for status in rule.get("onExitCodes", {}).get("values", [])
        }
        own = {"master": {exits.FAILED: "FailJob"}, "trainer": {exits.CRASHED: "Ignore"}}
        assert actions == {exits.LEFT: "Ignore", exits.REFUSED: "FailJob"} | own.get(role, {})


def test_only_trainers_go_to_spot_nodes_and_get_a_gpu():
    manifests = Manifests("gpu-spot")

    def labels(role, operator):
        affinity = manifests.pod(role)["affinity"]["nodeAffinity"]
        terms = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        found = [one for term in terms for one in term["matchExpressions"]]
        assert {one["operator"] for one in found} == {operator}
        return {(one["key"], *one["values"]) for one in found}

    for role in manifests.workloads:
        main = manifests.main(role)
        assert ("nvidia.com/gpu" in main["resources"]["limits"]) == (role == "trainer")
        assert main["image"].startswith("shoal-cuda:") == (role == "trainer")
        assert role == "trainer" or labels(role, "NotIn") == labels("trainer", "In")


@pytest.mark.parametrize("name", ["tls", pytest.param("base", marks=pytest.mark.slow)])
def test_the_demo_finishes_with_a_shard_replaced_under_a_new_address(name, tmp_path):
    need("openssl")
    containers = Manifests(name).containers(tmp_path / "volumes")
    play(scenarios.short_demo_with_a_shard_replaced, containers, tmp_path)


@pytest.mark.slow
def test_the_demo_finishes_on_an_existing_etcd_with_tls_and_a_password(tmp_path):
    need("openssl", "etcdctl")
    # The tls overlay's etcd stands in, under the other one's name and with no client certificates.
    manifests = Manifests("existing-etcd")
    host = manifests.environment("master")["SHOAL_ETCD"].split("/")[2].split(":")[0]
    etcd = Manifests("tls").containers(tmp_path / "volumes")["etcd"]
    certificates = certificate_recipe().replace("shoal-etcd", host)
    call("sh", "-ec", certificates, cwd=etcd.mounts["/etc/shoal/tls"])
    etcd.names = [host]
    del etcd.environment["ETCD_CLIENT_CERT_AUTH"], etcd.environment["ETCD_TRUSTED_CA_FILE"]
    Path("etcd-ca.crt").write_text((etcd.mounts["/etc/shoal/tls"] / "ca.crt").read_text())
    Path("etcd-password").write_text(f"{scenarios.PASSWORD}\n")
    containers = manifests.containers(tmp_path / "volumes")
    assert "etcd" not in containers
    play(scenarios.demo_on_an_etcd_with_users, containers | {"etcd": etcd}, tmp_path)


@pytest.mark.slow
def test_the_demo_finishes_in_a_bucket_with_no_shared_volume(tmp_path):
    need("openssl", "weed", "curl")
    manifests = Manifests("bucket")
    assert not manifests.of("PersistentVolumeClaim")
    Path("credentials").write_text(
        "[default]\naws_access_key_id=shoal\naws_secret_access_key=shoal\n"
    )
    containers = manifests.containers(tmp_path / "volumes")
    for container in containers.values():
        container.environment["AWS_ENDPOINT_URL"] = "http://bucket:8333"
    bucket = from_compose(tmp_path / "volumes", "compose.bucket.yaml")["bucket"]
    play(scenarios.short_demo_in_a_bucket, containers | {"bucket": bucket}, tmp_path)
