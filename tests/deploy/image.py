"""Carries out the Dockerfile in folders, and runs containers in the result. It needs root.

Base images cannot be pulled without an engine, so a fresh Debian stands in for both.
"""

import json
import os
import re
import shlex
import shutil
import ssl
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Template

from tests.deploy.cluster import NEW_MOUNTS, libc
from tests.deploy.tools import call
from tests.support.processes import ROOT

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TRUSTED = "/etc/ssl/certs/ca-certificates.crt"
_IN_ROOT = """
for path in /dev /etc/hosts /etc/resolv.conf; do mount --rbind $path "$0$path"; done
exec unshare --pid --fork --mount-proc=/proc --root="$0" "$@"
"""


@dataclass
class Image:
    root: Path
    environment: dict = field(default_factory=lambda: {"PATH": _PATH})
    user: str = "root"
    folder: str = "/"
    entry_point: list = field(default_factory=list)

    def path(self, inside):
        return self.root / Path(self.folder, inside).relative_to("/")

    def copy(self, root):
        call("cp", "-a", self.root, root)
        return replace(self, root=root, environment=dict(self.environment))

    def run(self, script, arguments):
        assert self.user == "root"
        variables = {"HOME": "/root", "PIP_CERT": _TRUSTED} | arguments | self.environment
        command = ["env", "-i", *map("=".join, variables.items()), "sh", "-c", script]
        call(
            "unshare", "--mount", "sh", "-ec", _IN_ROOT, self.root, f"--wd={self.folder}", *command
        )

    def start(self, container):
        """Become the container's command, as an engine would run it with a read-only root."""
        uid, gid = self.user.split(":")
        assert libc.unshare(NEW_MOUNTS) == 0
        for path, source in container.mounts.items():
            self.path(path).mkdir(parents=True, exist_ok=True)
            if path == "/tmp":
                source.chmod(0o1777)
            elif not any(source.iterdir()):
                covered = self.path(path).stat()
                os.chown(source, covered.st_uid, covered.st_gid)
        call("mount", "--bind", "-o", "ro", self.root, self.root)
        for path, source in container.mounts.items():
            mode = "ro" if path in container.read_only else "rw"
            call("mount", "--bind", "-o", mode, source, self.path(path))
        variables = self.environment | container.environment | {"NUMBA_DEBUG_CACHE": "1"}
        options = [f"--wd={container.folder or self.folder}", f"--setuid={uid}", f"--setgid={gid}"]
        command = ["env", "-i", *map("=".join, variables.items())]
        command += [] if container.joins else self.entry_point
        os.execvp("sh", ["sh", "-ec", _IN_ROOT, self.root, *options, *command, *container.command])


def instructions():
    text = re.sub(r"^\s*#.*\n", "", (ROOT / "deploy/Dockerfile").read_text(), flags=re.M)
    return [line.split(None, 1) for line in text.replace("\\\n", "").splitlines() if line]


def build(folder):
    context = _context(folder / "context")
    debian = _debian(folder / "debian")
    stages = {}
    for number, (word, rest) in enumerate(instructions()):
        if word == "FROM":
            base, _, name = rest.partition(" AS ")
            image = stages[name] = stages.get(base, debian).copy(folder / f"stage-{number}")
            arguments = {}
            if base.startswith("mambaorg/micromamba:"):
                # All that this image adds to Debian.
                _copy(Path(shutil.which("micromamba")).resolve(), image.path("/usr/bin/micromamba"))
                _copy(Path(ssl.get_default_verify_paths().cafile).resolve(), image.path(_TRUSTED))
            else:
                assert base in stages or base == "debian:trixie-slim"
        elif word == "ARG":
            arguments.update([rest.split("=")])
        elif word == "ENV":
            pairs = shlex.split(Template(rest).substitute(image.environment))
            image.environment.update(pair.split("=", 1) for pair in pairs)
        elif word == "USER":
            image.user = rest
        elif word == "WORKDIR":
            image.folder = rest
            image.path(rest).mkdir(exist_ok=True)
        elif word == "RUN":
            image.run(rest, arguments)
        elif word == "COPY":
            *sources, target = rest.split()
            origin = context
            if sources[0].startswith("--from="):
                origin = stages[sources.pop(0).removeprefix("--from=")].root
            for source in sources:
                _copy(origin / source.lstrip("/"), image.path(target))
        elif word == "ENTRYPOINT":
            image.entry_point = json.loads(rest)
        else:
            assert word == "CMD", f"{word} is not known here"
    return image


def _debian(root):
    # Its mounts must not outlive it, even if it is killed.
    call("unshare", "--mount", "debootstrap", "--variant=minbase", "trixie", root)
    # As in Debian's images: a package must not start its service.
    (root / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
    (root / "usr/sbin/policy-rc.d").chmod(0o755)
    (root / "etc/hosts").touch()
    return Image(root)


def _context(folder):
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    for name in (line[1:] for line in lines if line.startswith("!")):
        _copy(ROOT / name, folder / name)
    for cache in list(folder.rglob("__pycache__")):
        shutil.rmtree(cache)
    return folder


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    call("cp", "-a", f"{source}/." if source.is_dir() else source, target)
