"""Reads the compose file and the manifests, with their own tools, into one form."""

import base64
import json
import math
import shutil
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import yaml

from tests.deploy.tools import call, certificate_recipe, documented, need
from tests.support.processes import ROOT

KUBERNETES = ROOT / "deploy/kubernetes"
OVERLAYS = sorted(path.name for path in (KUBERNETES / "overlays").iterdir())
ROLES = ("master", "pserver", "trainer")
COMPONENT = "app.kubernetes.io/component"


@dataclass
class Container:
    command: list
    environment: dict
    replicas: int = 1
    mounts: dict = field(default_factory=dict)  # path -> folder here, or None for a private one
    read_only: set = field(default_factory=set)  # paths
    probes: list = field(default_factory=list)  # as in a pod, with ports as numbers
    names: list = field(default_factory=list)  # in DNS
    folder: str | None = None
    joins: bool = False  # as a probe or `exec` does, which the image's entry point does not see


def compose_file(*more, **variables):
    need("docker-compose")
    command = ["docker-compose", "-f", ROOT / "deploy/compose.yaml", "--profile", "console"]
    command += [word for name in more for word in ("-f", ROOT / "deploy" / name)]
    variables = {"PWD": str(Path.cwd()), "TORCH": ""} | variables
    return json.loads(call(*command, "config", "--format", "json", env=variables))


def from_compose(volumes, *more, **variables):
    containers = {}
    for name, service in compose_file(*more, **variables)["services"].items():
        mounts = {path.partition(":")[0]: None for path in service["tmpfs"]}
        # A bind mount's source is absolute, so it stays what it is.
        mounts |= {mount["target"]: volumes / mount["source"] for mount in service["volumes"]}
        check = service.get("healthcheck")
        containers[name] = Container(
            service["command"],
            service.get("environment", {}),
            service.get("deploy", {}).get("replicas", 1),
            mounts,
            {mount["target"] for mount in service["volumes"] if mount.get("read_only")},
            [{"exec": {"command": check["test"][1:]}}] if check else [],
            [name],
            service.get("working_dir"),
        )
    return containers


@cache
def _render(folder):
    need("kubectl")
    return call("kubectl", "kustomize", folder)


def render(name):
    """The base, an overlay, or the doc page's example: alone, or with every component."""
    if name == "base":
        return _render(KUBERNETES)
    if name in OVERLAYS:
        return _render(KUBERNETES / "overlays" / name)
    mine = shutil.copytree(KUBERNETES, Path(name).resolve()) / "mine"
    mine.mkdir()
    shutil.copy(ROOT / "examples/digits.py", mine / "train.py")
    example = yaml.safe_load(documented("components:"))
    if name == "combined":
        example["components"] = [
            f"../components/{c}" for c in ("tls", "existing-etcd", "bucket", "gpu-spot")
        ]
        example["patches"] = [p for p in example["patches"] if "shoal-shared" not in str(p)]
    (mine / "kustomization.yaml").write_text(yaml.safe_dump(example))
    return _render(mine)


VARIANTS = ["base", *OVERLAYS, "example", "combined"]


class Manifests:
    def __init__(self, name):
        self.text = render(name)
        self.objects = list(yaml.safe_load_all(self.text))
        self.workloads = {
            workload["metadata"]["labels"][COMPONENT]: workload
            for workload in self.of("Job", "Deployment", "StatefulSet")
        }

    def of(self, *kinds):
        return [item for item in self.objects if item["kind"] in kinds]

    def named(self, kind, name):
        (item,) = [item for item in self.of(kind) if item["metadata"]["name"] == name]
        return item

    def pod(self, role):
        return self.workloads[role]["spec"]["template"]["spec"]

    def labels(self, role):
        return self.workloads[role]["spec"]["template"]["metadata"]["labels"]

    def main(self, role):
        (container,) = self.pod(role)["containers"]
        return container

    def ports(self, role):
        return {port["name"]: port["containerPort"] for port in self.main(role).get("ports", [])}

    def selected(self, selector):
        def matches(labels):
            terms = selector.get("matchExpressions", [])
            assert all(term["operator"] == "In" for term in terms)
            return selector["matchLabels"].items() <= labels.items() and all(
                labels.get(term["key"]) in term["values"] for term in terms
            )

        return {role for role in self.workloads if matches(self.labels(role))}

    def environment(self, role):
        main, values = self.main(role), {}
        for source in main.get("envFrom", []):
            values |= self.named("ConfigMap", source["configMapRef"]["name"])["data"]
        for variable in main.get("env", []):
            if "valueFrom" in variable:
                kind, resource = variable["valueFrom"]["resourceFieldRef"]["resource"].split(".")
                values[variable["name"]] = str(math.ceil(float(main["resources"][kind][resource])))
            else:
                values[variable["name"]] = variable["value"]
        return values

    def probes(self, role):
        found = []
        for probe in (value for key, value in self.main(role).items() if key.endswith("Probe")):
            (kind,) = probe.keys() & {"exec", "grpc", "httpGet", "tcpSocket"}
            how = dict(probe[kind])
            if isinstance(how.get("port"), str):
                how["port"] = self.ports(role)[how["port"]]
            if {kind: how} not in found:
                found.append({kind: how})
        return found

    def containers(self, volumes):
        """Secrets are made by the doc page's commands, in the working folder."""
        return {role: self._container(role, volumes) for role in self.workloads}

    def _container(self, role, volumes):
        spec, main = self.workloads[role]["spec"], self.main(role)
        assert "command" not in main, "it would replace the image's entry point"
        sources = {v["name"]: self._volume(v, volumes) for v in self.pod(role)["volumes"]}
        for claim in spec.get("volumeClaimTemplates", []):
            sources[claim["metadata"]["name"]] = volumes / role
        return Container(
            main["args"],
            self.environment(role),
            spec.get("parallelism", 1),
            {mount["mountPath"]: sources[mount["name"]] for mount in main["volumeMounts"]},
            {mount["mountPath"] for mount in main["volumeMounts"] if mount.get("readOnly")},
            self.probes(role),
            [
                service["metadata"]["name"]
                for service in self.of("Service")
                if role in self.selected({"matchLabels": service["spec"]["selector"]})
            ],
        )

    def _volume(self, volume, volumes):
        if "emptyDir" in volume:
            return None
        if claim := volume.get("persistentVolumeClaim"):
            self.named("PersistentVolumeClaim", claim["claimName"])
            return volumes / claim["claimName"]
        name = volume["secret"]["secretName"] if "secret" in volume else volume["configMap"]["name"]
        if not (folder := volumes / name).exists():
            folder.mkdir(parents=True)
            files = secret(name) if "secret" in volume else self.named("ConfigMap", name)["data"]
            for file, text in files.items():
                (folder / file).write_text(text)
        return folder


def secret(name):
    offline = 'kubectl() { command kubectl "$@" --dry-run=client -o json; }\n'
    files = certificate_recipe() if name == "shoal-tls" else ""
    create = documented(f"create secret generic {name} ")
    made = json.loads(call("sh", "-ec", offline + files + create))
    return {file: base64.b64decode(data).decode() for file, data in made["data"].items()}
