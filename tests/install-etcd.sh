#!/bin/sh
# Makes sure that the tests find an etcd server: on PATH, or else in .tools/bin.
set -eu
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
if command -v etcd >/dev/null || [ -x "$tools/bin/etcd" ]; then
    exit 0
fi
mkdir -p "$tools/bin"

from_debian() {
    # Unpacked rather than installed, which needs no root and starts no system service.
    apt="apt-get -qq -o Dir::State::Lists=$tools/lists -o Dir::Cache=$tools/cache"
    mkdir -p "$tools/lists/partial" "$tools/cache" &&
        $apt update &&
        (cd "$tools" && $apt download etcd-server) &&
        dpkg -x "$tools"/etcd-server_*.deb "$tools/etcd" &&
        ln -sf ../etcd/usr/bin/etcd "$tools/bin/etcd"
}

from_conda_forge() {
    "$1" create -q -y -p "$tools/etcd" -c conda-forge etcd && ln -sf ../etcd/bin/etcd "$tools/bin/etcd"
}

command -v apt-get >/dev/null && from_debian && exit 0
for conda in micromamba mamba conda; do
    command -v $conda >/dev/null && from_conda_forge $conda && exit 0
done
command -v brew >/dev/null && brew install etcd && exit 0
echo "The tests need an etcd server, 3.4 or later. Install one, and put it on PATH." >&2
exit 1
