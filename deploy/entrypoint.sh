#!/bin/sh
# Lets numba find the kernels that were compiled into the image, and then runs the command.
set -eu

# numba's cache is keyed by the exact CPU model, which a cluster seldom shares with the builder.
# Every x86 server with AVX2 can use one common target. Any other CPU compiles for itself.
if [ -z "${NUMBA_CPU_NAME:-}" ] && ld.so --help | grep -q 'x86-64-v3 (supported'; then
    export NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=
fi

# numba does not read a cache that it cannot write to, and the image is read-only.
cp -R --update=none /opt/shoal/kernels/. "$NUMBA_CACHE_DIR"

exec "$@"
