#!/bin/sh
# Puts the programs that the tests run in .tools/bin. With --slow or --image, also those of
# `make test-slow` or `make test-image`. Nothing is installed on the system. It fails unless all are
# there in the end, since a test whose tool is missing is only skipped.
set -eu
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
mkdir -p "$tools/bin"
PATH="$PATH:/usr/sbin:/sbin"

have() { # PROGRAM...
    for program; do
        [ -x "$tools/bin/$program" ] || command -v "$program" >/dev/null || return
    done
}

from_conda_forge() { # FOLDER "PACKAGES" PROGRAM...
    folder=$1 packages=$2
    shift 2
    [ -x "$tools/bin/$1" ] && return
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "Cannot fetch $packages: there is no micromamba, mamba or conda." >&2
        return 1
    }
    "$conda" create -q -y -p "$tools/$folder" --override-channels -c conda-forge $packages
    for program; do
        ln -sf "../$folder/bin/$program" "$tools/bin/$program"
    done
}

from_debian() { # "PACKAGES" PROGRAM...
    packages=$1 package=${1%% *}
    root="$tools/debian/$package"
    shift
    have "$@" && return
    apt="apt-get -qq -o Dir::State::Lists=$tools/debian/lists -o Dir::Cache=$root/cache"
    apt="$apt -o Debug::NoLocking=1 -o APT::Sandbox::User=$(id -un)"
    mkdir -p "$tools/debian/lists/partial" "$root/cache/archives/partial"
    [ -n "${updated:-}" ] || $apt update
    updated=1
    # With the libraries that this machine lacks.
    $apt install --download-only --reinstall --no-install-recommends -y $packages
    for archive in "$root"/cache/archives/*.deb; do
        dpkg -x "$archive" "$root"
    done
    lib="lib/$(uname -m)-linux-gnu"
    for program; do
        # Chromium's own wrapper is in bin, and knows only where the system would have it.
        file=$(cd "$root" && find . -type f \( -path "*bin/$program" -o -path "*bin/$program-wlm" \
            -o -path "*/lib/$program/$program" \) | sort | tail -1)
        cat >"$tools/bin/$program" <<WRAPPER
#!/bin/sh
root="\${0%/*}/../debian/$package"
export LD_LIBRARY_PATH="\$root/usr/$lib:\$root/$lib:\$root/usr/$lib/slurm-wlm:\$root/usr/$lib/pulseaudio"
export DEBOOTSTRAP_DIR="\$root/usr/share/debootstrap"
exec "\$root/$file" "\$@"
WRAPPER
        chmod +x "$tools/bin/$program"
    done
}

{
    from_conda_forge clients "docker-compose kubernetes-client" kubectl docker-compose
    from_conda_forge seaweedfs seaweedfs weed
    if [ "${1:-}" = --slow ]; then
        from_conda_forge kubernetes kubernetes-server kube-apiserver kube-controller-manager
    fi
} &
fetching=$!
from_debian iproute2 ip tc
from_debian etcd-client etcdctl
from_debian util-linux unshare nsenter
from_debian mount mount
from_debian openssl openssl
if [ "${1:-}" = --slow ]; then
    from_debian chromium chromium
    from_debian "slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge" \
        slurmctld slurmd slurmstepd sbatch srun scontrol squeue munged
fi
if [ "${1:-}" = --image ]; then
    from_debian debootstrap debootstrap
fi
wait $fetching
