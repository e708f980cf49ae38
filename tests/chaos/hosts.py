"""Network namespaces that stand for hosts, on a bridge in the caller's own namespace."""

import os
import subprocess
import sys

from tests.support.waiting import wait_until

HUB = "10.77.0.1"
_PROBE = "import socket, sys; socket.create_connection((sys.argv[1], 9), 0.5)"


def isolated(command):
    """The command, in a network namespace of its own that nothing else can see."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--net", *as_root, *command]


def _ip(line, inside=()):
    subprocess.run([*inside, "ip", *line.split()], check=True)


class Host:
    """Its namespace lasts as long as this process does, so even SIGKILL leaves none behind."""

    def __init__(self, number):
        self.address, link = f"10.77.0.{number + 10}", f"host{number}"
        holder = ["unshare", "--net", "--uts", "cat"]
        self.name, self._holder = link, subprocess.Popen(holder, stdin=subprocess.PIPE)
        self.namespace = f"/proc/{self._holder.pid}/ns/net"
        wait_until(lambda: os.readlink(self.namespace) != os.readlink("/proc/self/ns/net"), link)
        self.inside = ["nsenter", "--net", "--uts", f"--target={self._holder.pid}"]
        subprocess.run([*self.inside, "hostname", self.name], check=True)
        _ip(f"link add {link} type veth peer name eth0 netns {self._holder.pid}")
        _ip(f"link set {link} master hub up")
        for line in (f"addr add {self.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            _ip(line, self.inside)

    def has(self, pid):
        return os.readlink(f"/proc/{pid}/ns/net") == os.readlink(self.namespace)

    def block(self, address):
        """What this host sends there is lost in silence: it goes to a card that nobody has."""
        _ip(f"neigh replace {address} lladdr 02:00:00:00:00:00 dev eth0 nud permanent", self.inside)

    def unblock(self, address):
        _ip(f"neigh flush to {address} nud all", self.inside)

    def unplug(self):
        """Its address goes silent for good, as a deleted pod's does."""
        _ip("link delete eth0", self.inside)

    def reaches(self, address):
        probe = [*self.inside, sys.executable, "-S", "-c", _PROBE, address]
        return b"ConnectionRefusedError" in subprocess.run(probe, capture_output=True).stderr

    def close(self):
        self._holder.communicate()


def make_hosts(count):
    for line in ("link set lo up", "link add hub type bridge", f"addr add {HUB}/24 dev hub"):
        _ip(line)
    _ip("link set hub address 02:00:00:00:00:01 up")
    return [Host(number) for number in range(count)]
