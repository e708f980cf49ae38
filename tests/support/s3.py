"""A real S3 server, SeaweedFS, behind a proxy that a test can make fail."""

import http.client
import os
import secrets
import shutil
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import s3fs

from shoal.urls import Url, filesystem
from tests.support.etcd import free_port
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

WEED = shutil.which("weed", path=f"{os.environ['PATH']}{os.pathsep}{ROOT / '.tools/bin'}")
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]
_ERRORS = {500: "InternalError", 503: "SlowDown"}


class S3:
    """`fault(method, path)` may block, and may return a status to answer with, or "drop"."""

    def __init__(self, folder, host="127.0.0.1"):
        self._folder, self._ports = Path(folder), {name: free_port() for name in _PORTS}
        self.fault, self.sent = lambda method, path: None, []
        self._proxy = _Proxy((host, 0), _Handler)
        self._proxy.s3, self._proxy.upstream = self, self._ports["s3.port"]
        self.direct_url = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.environment = CREDENTIALS | {
            "AWS_ENDPOINT_URL": f"http://{host}:{self._proxy.server_port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # so that Shoal meets each fault, and soon
            "NO_PROXY": f"127.0.0.1,{host}",
        }

    def start(self):
        self._folder.mkdir(parents=True, exist_ok=True)
        flags = [f"-{name}={port}" for name, port in self._ports.items()]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0"]
        flags += ["-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=0"]
        with (self._folder / "log").open("ab") as log:
            command = [WEED, "server", f"-dir={self._folder}", *flags]
            self._process = subprocess.Popen(command, stderr=log, env=os.environ | CREDENTIALS)
        threading.Thread(target=self._proxy.serve_forever, daemon=True).start()
        key, secret = CREDENTIALS.values()
        self.system = s3fs.S3FileSystem(
            key=key, secret=secret, endpoint_url=self.direct_url, use_listings_cache=False
        )
        wait_until(self._takes_a_put, "SeaweedFS to start")
        return self

    def new_prefix(self):
        return Url("s3://jobs", (secrets.token_hex(4),))

    @contextmanager
    def away(self):
        self.fault = lambda method, path: 500
        try:
            yield
        finally:
            self.fault = lambda method, path: None

    def uploads(self):
        found = self.system.call_s3("list_multipart_uploads", Bucket="jobs")
        return [upload["Key"] for upload in found.get("Uploads", [])]

    def close(self):
        self._proxy.shutdown()
        self._proxy.server_close()
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _takes_a_put(self):
        with suppress(OSError), closing(_connect(self._ports["s3.port"])) as connection:
            connection.connect()
            with suppress(FileExistsError):
                self.system.mkdir("jobs")
            self.system.pipe_file("jobs/ready", b"?")
            return True


@contextmanager
def pointed_at(environment):
    """This process's own clients, which fsspec would otherwise keep from another server."""
    s3fs.S3FileSystem.clear_instance_cache()
    filesystem.cache_clear()
    with patch.dict(os.environ, environment):
        yield


def _connect(port):
    return http.client.HTTPConnection("127.0.0.1", port)


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        """Its clients are killed on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (fault := self.server.s3.fault(self.command, self.path)) == "drop":
            self.close_connection = True
        elif fault:
            text = (
                f"<Error><Code>{_ERRORS[fault]}</Code><Message>{_ERRORS[fault]}</Message></Error>"
            )
            self._answer(fault, {}, text.encode())
        else:
            with closing(_connect(self.server.upstream)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                self._answer(reply.status, dict(reply.headers), reply.read())

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

    def _answer(self, status, headers, body):
        self.server.s3.sent.append((self.path, len(body)))
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass
