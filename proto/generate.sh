#!/bin/sh
# Usage: proto/generate.sh BIN OUT. Writes the generated code under OUT/shoal/proto.
set -eu
PATH="$1:$PATH"
python -m grpc_tools.protoc -I. --python_out="$2" --mypy_out="quiet:$2" shoal/proto/*.proto
python -m grpc_tools.protoc -I. --grpc_python_out="$2" --mypy_grpc_out="quiet:$2" \
    shoal/proto/master.proto shoal/proto/pserver.proto shoal/proto/store.proto
