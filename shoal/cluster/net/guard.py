"""Admits to a gRPC server only those callers who prove the job's token."""

import logging
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health

from shoal.cluster.net.access import ADDRESSEE, PROOF, WRONG_TOKEN, proves
from shoal.process.logs import Notice


class Guard(grpc.ServerInterceptor):
    """Stands before every method but the health checks, and reads no message of a call it refuses."""

    def __init__(self, addressee: Callable[[], str], proof: Callable[[], str]) -> None:
        """They give what a call must have as its addressee, and as its proof."""
        self._addressee, self._proof = addressee, proof
        self._refused = Notice(logging.WARNING, after=0)

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Any], call: grpc.HandlerCallDetails
    ) -> Any:
        metadata, ours = dict(call.invocation_metadata), self._addressee()
        if metadata.get(ADDRESSEE, ours) != ours:
            return _refusing(
                grpc.StatusCode.FAILED_PRECONDITION, "another process now has this address"
            )
        is_open = call.method.startswith(f"/{health.SERVICE_NAME}/")
        if is_open or proves(metadata.get(PROOF, ""), self._proof()):
            return continuation(call)
        self._refused.show("refuses a caller whose token is missing, or is not this process's")
        return _refusing(grpc.StatusCode.UNAUTHENTICATED, WRONG_TOKEN)


def _refusing(code: grpc.StatusCode, why: str) -> Any:
    return grpc.stream_unary_rpc_method_handler(lambda _, context: context.abort(code, why))
