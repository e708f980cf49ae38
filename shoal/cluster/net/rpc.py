"""gRPC channels and servers, set up the same way in every role."""

from concurrent.futures import ThreadPoolExecutor

import grpc

# Control messages are small, but a spec lists every file and a ledger every skip.
CONTROL_BYTES = 256 << 20
# A trainer holds one thread of each server. Threads are made only when needed.
_MOST_THREADS = 4096
_PING_MS = 10_000  # etcd drops a client that pings more often than every 5 s

_OPTIONS = {
    "grpc.keepalive_time_ms": _PING_MS,
    "grpc.keepalive_timeout_ms": 2 * _PING_MS,
    "grpc.http2.ping_timeout_ms": 2 * _PING_MS,
    "grpc.http2.max_pings_without_data": 0,
}
_CLIENT_OPTIONS = _OPTIONS | {
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.use_local_subchannel_pool": 1,
}
_SERVER_OPTIONS = _OPTIONS | {
    "grpc.max_receive_message_length": CONTROL_BYTES,
    "grpc.so_reuseport": 0,
    "grpc.http2.max_ping_strikes": 0,
    # A fixed window. Left to grow, it has gRPC buffer a whole push that the shard then copies.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 8 << 20,
}

STORAGE_FAILED = (
    grpc.StatusCode.ABORTED
)  # a shard's or head's answer when it cannot use the job's folder
POLL_SECONDS = 2.0  # the longest that a master keeps a caller waiting for work


class CallError(Exception):
    """A peer did not answer, or refused. The caller looks at the store again and carries on.

    Its text follows the words "waiting for".
    """

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE) -> None:
        super().__init__(message)
        self.code = code


def open_channel(
    address: str,
    most_bytes: int = CONTROL_BYTES,
    credentials: grpc.ChannelCredentials | None = None,
    name: str = "",
) -> grpc.Channel:
    """With `name`, the peer's certificate must have that name rather than its address."""
    options: dict[str, int | str] = {
        **_CLIENT_OPTIONS,
        "grpc.max_send_message_length": most_bytes,
        "grpc.max_receive_message_length": most_bytes,
    }
    if not credentials:
        return grpc.insecure_channel(address, list(options.items()))
    if name:
        options["grpc.ssl_target_name_override"] = name
    return grpc.secure_channel(address, credentials, list(options.items()))


def new_server(guard: "grpc.ServerInterceptor") -> grpc.Server:
    options = list(_SERVER_OPTIONS.items())
    return grpc.server(ThreadPoolExecutor(_MOST_THREADS), interceptors=[guard], options=options)


def explain(error: grpc.RpcError) -> str:
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return "no answer in time"
    details = error.details() or error.code().name
    return "connection refused" if "Connection refused" in details else details
