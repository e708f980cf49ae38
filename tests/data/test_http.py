"""URLs, against HTTP servers on loopback that misbehave as real ones do."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from shoal import Dataset, ShoalError
from shoal.data import reader, storage
from shoal.errors import StorageError
from tests.support.reading import fetch, opened, records

LINES = "".join(f"{number}\n" for number in range(5000)).encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, body = self.server, LINES
        server.paths.append(self.path)
        if server.busy or "missing" in self.path:
            self.send_error(503 if server.busy else 404)
            server.busy = max(0, server.busy - 1)
            return
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        # As nginx does, it gives up ranges for a client that takes gzip.
        if ranged := wanted and server.ranges and "gzip" not in self.headers["Accept-Encoding"]:
            body = body[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_response(206 if ranged else 200)
        self.send_header("Content-Length", len(body))
        self.send_header("Last-Modified", "Mon, 28 Dec 2026 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(storage, "_FIRST_PAUSE_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.busy, server.ranges, server.paths = 0, True, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_busy_server_is_asked_again_and_a_missing_file_is_not(server):
    server.busy = 4
    dataset = opened(f"{server.url}/a.txt")
    assert (fetch(dataset, [4000]), server.busy) == (["4000"], 0)
    server.busy = 99
    with pytest.raises(StorageError, match="503"):
        fetch(dataset, [1])
    with pytest.raises(ShoalError, match=r"Cannot list.*503"):
        opened(f"{server.url}/a.txt")
    server.busy, server.paths = 0, []
    with pytest.raises(ShoalError, match="No file matches"):
        opened(f"{server.url}/missing.txt")
    assert len(server.paths) <= 2


def test_a_copy_serves_while_its_original_is_away(server, monkeypatch):
    monkeypatch.setattr(reader, "_REMOTE_CHECK_SECONDS", 0)
    dataset = opened(f"{server.url}/a.csv", header=False)
    server.busy = 99
    assert [list(row.values()) for row in fetch(dataset, [7])] == [[7]]
    assert server.busy < 99


def test_a_server_without_ranges_is_named(server):
    dataset, server.ranges = opened(f"{server.url}/a.txt"), False
    with pytest.raises(ShoalError, match="sends the whole file for a part of it"):
        fetch(dataset, [4000])


def test_the_time_of_a_change_is_a_version(server):
    assert storage.version(f"{server.url}/a.txt").mark.startswith("Mon, 28 Dec")


def test_the_environments_proxy_is_used(server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url)
    assert len(records("http://127.0.0.1:9/a.txt")) == 5000
    assert set(server.paths) == {"http://127.0.0.1:9/a.txt"}


class WithHost(MemoryFileSystem):
    """As those of HDFS and FTP, it takes the host out of the path."""

    protocol = "hosted"

    @classmethod
    def _strip_protocol(cls, path):
        return re.sub("^hosted://[^/]*", "", path).rstrip("/")


@pytest.mark.parametrize("start", ["hosted://me@data:8020/data", "memory:///data"])
@pytest.mark.parametrize("end", ["", "/", "/*.txt"])
def test_the_files_of_a_folder_keep_its_host(start, end):
    fsspec.register_implementation("hosted", WithHost, clobber=True)
    fsspec.filesystem("memory").pipe({"/data/0.txt": b"0\n", "/data/1.txt": b"1\n"})
    assert Dataset(start + end, batch_size=1).files == (f"{start}/0.txt", f"{start}/1.txt")
