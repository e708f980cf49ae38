"""Serves the page, to callers who name this host and, beyond loopback, have its key."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import plotly
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from shoal.cluster.net import addresses
from shoal.cluster.net.access import Access, proves
from shoal.dashboard.figures import Figures
from shoal.errors import ShoalError
from shoal.process.settings import Settings
from shoal.proto.job_pb2 import Member

_STATIC = Path(__file__).with_name("static")
_PLOTLY = Path(plotly.__file__).with_name("package_data") / "plotly.min.js"
_HEADERS = [
    # Plotly writes its styles into the page.
    (
        "Content-Security-Policy",
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
        "base-uri 'none'; frame-ancestors 'none'",
    ),
    ("Referrer-Policy", "no-referrer"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-cache"),
]


@contextmanager
def serving(figures: Figures, settings: Settings) -> Iterator[str]:
    """Yield the page's URL."""
    host, port = addresses.split(settings.listening)
    key = "" if addresses.is_loopback(host) else _key(settings)
    try:
        listener = addresses.listener(host, port)
    except OSError as error:
        raise ShoalError(
            f"Cannot listen on {settings.listening!r}: {error.strerror}. Give --listen an address of "
            "this machine and a free port."
        ) from None
    shown = addresses.advertised_host(settings)
    names = {shown, host, "localhost", "127.0.0.1", "::1", *[socket.gethostname()] * bool(key)}
    hosts = [addresses.join(name, 0).removesuffix(":0").lower() for name in names]
    config = uvicorn.Config(
        _application(figures, hosts, key),
        headers=_HEADERS,
        log_config=None,
        access_log=False,  # a request has the key
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="shoal-page", daemon=True)
    url = f"http://{addresses.join(shown, listener.getsockname()[1])}/"
    thread.start()
    try:
        yield f"{url}?key={key}" if key else url
    finally:
        server.should_exit = True
        thread.join()


def _key(settings: Settings) -> str:
    """It opens only the page, so the token itself never crosses the network."""
    if not (key := Access(settings).proof(Member(id="dashboard"), "")):
        raise ShoalError(
            "Beyond loopback the page needs the job's token, in SHOAL_TOKEN or --token-file. Or "
            "leave out --listen, and forward the port with `ssh -L`."
        )
    return key


def _application(figures: Figures, hosts: list[str], key: str) -> Starlette:
    def refusal(request: Request) -> Response | None:
        if proves(request.query_params.get("key", ""), key):
            return None
        return PlainTextResponse("Open the whole link that `shoal dashboard` has printed.", 403)

    def page(request: Request) -> Response:
        return refusal(request) or FileResponse(_STATIC / "index.html")

    def data(request: Request) -> Response:
        subject = request.query_params.get("subject", "")
        # msgspec writes null for a number that is not finite.
        return refusal(request) or Response(
            msgspec.json.encode(figures.read(subject)), media_type="application/json"
        )

    routes = [
        Route("/", page),
        Route("/figures", data),
        Route("/plotly.js", lambda request: FileResponse(_PLOTLY)),
        Mount("/static", StaticFiles(directory=_STATIC)),
    ]
    middleware = [
        Middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False),
        Middleware(GZipMiddleware, compresslevel=1),
    ]
    return Starlette(routes=routes, middleware=middleware)
