#!/bin/sh
# Installs the optional peers that are named, or all of them, each in a venv under .tools/peers.
set -eu
root="$(cd "$(dirname "$0")/.." && pwd)"
python="$root/.venv/bin/python"
if [ ! -x "$python" ]; then
    echo "The peers need Shoal's own .venv. Run \`make peers\`, which makes it first." >&2
    exit 1
fi
mkdir -p "$root/.tools/peers"
peers="$(cd "$root/.tools/peers" && pwd -P)"
site='import os, sysconfig; print(os.path.realpath(sysconfig.get_path("purelib")))'

[ $# -gt 0 ] || set -- ray tensorflow paddle torchrec
for peer; do
    case $peer in
    ray) packages="ray~=2.61.0" ;;
    tensorflow) packages="tensorflow-cpu==2.22.0" ;;
    paddle) packages="paddlepaddle==2.6.2 numpy<2 protobuf==4.25.8 setuptools" ;;
    torchrec) packages="tensordict torchmetrics==1.0.3 tqdm pyre-extensions iopath" ;;
    *) echo "There is no peer '$peer'. Choose from ray, tensorflow, paddle and torchrec." >&2 && exit 2 ;;
    esac
    venv="$peers/$peer"
    # Written last, so that an install that was cut short does not count.
    if [ "$(cat "$venv/ready" 2>/dev/null)" != "$packages" ]; then
        "$python" -m venv --clear "$venv"
        if [ "$peer" = ray ] || [ "$peer" = torchrec ]; then # it borrows torch: the same build as Shoal's, and no download
            "$python" -c "$site" >"$("$venv/bin/python" -c "$site")/borrowed.pth"
        fi
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check $packages
        if [ "$peer" = torchrec ]; then # alone, since it asks for FBGEMM's build for GPUs
            "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps \
                fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
        fi
        echo "$packages" >"$venv/ready"
    fi
    echo "$peer is installed in $venv"
done
