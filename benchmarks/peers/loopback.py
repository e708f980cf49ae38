"""Keeps a peer that would listen on every interface to itself. Needs Linux, `unshare` and `ip`."""

import os
import sys

_INSIDE = "BENCH_LOOPBACK_ONLY"


def confine():
    """Start this script again where there is only loopback, and where its exit ends its children."""
    if _INSIDE not in os.environ:
        spaces = ["--map-root-user", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        shell = ["sh", "-c", 'ip link set lo up && hostname localhost && exec "$@"', "sh"]
        command = ["unshare", *spaces, *shell, *own_command()]
        os.execvpe("unshare", command, os.environ | {_INSIDE: "1"})


def own_command():
    return [sys.executable, *sys.orig_argv[1:]]
