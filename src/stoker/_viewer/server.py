"""The read-only web server behind `stoker view`."""

import errno
import ipaddress
import socket
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

from stoker._errors import InvalidValueError, MissingKeyError, MissingRunError, StokerError
from stoker._reports.summary import to_strict_json
from stoker._run.catalog import find_runs, reading
from stoker._run.folder import shown
from stoker._run.reader import LAST_STEP
from stoker._text import printable
from stoker._viewer.api import RunTable, curve_answer, layers_answer, run_answer, sample_answer
from stoker._viewer.assets import assets, joined_page
from stoker._viewer.media import histograms_answer, item_answer, steps_answer

_HEADERS = {
    # Plotly styles its elements inline, and draws heat maps into images.
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "base-uri 'none'; form-action 'none'; media-src data:"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
# They are named here, because the system's own table of types is wrong on some machines.
_MEDIA_TYPES = {
    ".js": "text/javascript; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".svg": "image/svg+xml",
}


def make_app(root: Path, host: str = "127.0.0.1") -> Starlette:
    """The page for the runs under `root`, for a server that listens on `host`."""
    files, table, runs = assets(), RunTable(root.name), find_runs(root)
    html, script = joined_page()
    one_at_a_time = threading.Lock()

    def folder_of(request: Request, name: str | None = None) -> Path:
        # A name is only ever looked up among the runs found, and never made into a path.
        name = request.query_params.get("run", "") if name is None else name
        if folder := runs.get(name) or find_runs(root).get(name):
            return folder
        raise MissingRunError(f"There is no run {name!r}.")

    def asset(request: Request) -> Response:
        if not (file := files.get(request.path_params["name"])):
            return PlainTextResponse("Not Found", 404)
        # A browser that has Plotly's 5 MB keeps them, and the code that it compiled from them.
        response = StaticFiles().file_response(file, file.stat(), request.scope)
        response.headers["content-type"] = _MEDIA_TYPES[file.suffix]
        return response

    @asynccontextmanager
    async def reading_ahead(app: Starlette) -> AsyncIterator[None]:
        """The table is read while the user opens the browser."""
        threading.Thread(target=table.answer, args=(runs,), daemon=True).start()
        yield

    def list_runs(request: Request) -> Response:
        nonlocal runs
        runs = find_runs(root) if root.is_dir() else {}
        return _json(table.answer(runs))

    def one_run(request: Request) -> Response:
        with reading(folder_of(request)) as reader:
            return _json(run_answer(reader))

    def ranged(answer: Callable[..., Any]) -> Callable[[Request], Response]:
        def endpoint(request: Request) -> Response:
            span = _span(request)
            with reading(folder_of(request)) as reader:
                return _json(reader.batched(answer, request.query_params.get("key", ""), *span))

        return endpoint

    def each(answer: Callable[..., Any]) -> Callable[[Request], Response]:
        """Answers by run and then by key, for all that are named: a sweep has too many to ask."""

        def one(request: Request, name: str) -> list[Any]:
            keys, span = request.query_params.getlist("key"), _span(request)
            try:
                with reading(folder_of(request, name)) as reader:
                    return [reader.batched(answer, key, *span) for key in keys]
            except StokerError as error:
                return [{"error": str(error)}] * len(keys)

        def endpoint(request: Request) -> Response:
            # SQLite gives up the GIL for each row, so threads that read at once slow each other.
            with one_at_a_time:
                return _json([one(request, name) for name in request.query_params.getlist("run")])

        return endpoint

    async def guard(request: Request, proceed: RequestResponseEndpoint) -> Response:
        if not _is_own_name(request.headers.get("host", ""), host):
            return PlainTextResponse("Unknown Host. Open the address that stoker printed.", 400)
        response = await proceed(request)
        response.headers.update(_HEADERS)
        return response

    return Starlette(
        routes=[
            Route("/", lambda request: HTMLResponse(html)),
            Route("/assets/all.js", lambda request: Response(script, media_type="text/javascript")),
            Route("/assets/{name}", asset),
            Route("/data/runs", list_runs),
            Route("/data/run", one_run),
            Route("/data/each/run", each(lambda reader, *_: run_answer(reader))),
            Route("/data/each/sample", each(sample_answer)),
            Route("/data/curve", ranged(curve_answer)),
            Route("/data/layers", ranged(layers_answer)),
            Route("/data/steps", ranged(steps_answer)),
            Route("/data/item", ranged(item_answer)),
            Route("/data/histograms", ranged(histograms_answer)),
        ],
        middleware=[
            Middleware(BaseHTTPMiddleware, dispatch=guard),
            Middleware(GZipMiddleware, compresslevel=1),  # A forwarded port may be on a slow line.
        ],
        exception_handlers={StokerError: _refusal},
        lifespan=reading_ahead,
    )


def serve(root: Path, host: str, port: int) -> None:
    """Say the address, and answer until interrupted."""
    app = make_app(root, host)
    with _listen(host, port) as listener, suppress(KeyboardInterrupt):
        address, port = listener.getsockname()[:2]
        bound = ipaddress.ip_address(address)
        name = socket.gethostname() if bound.is_unspecified else host
        name = f"[{name}]" if ":" in name else name
        page = f"http://{name}:{port}/"
        print(printable(f"Showing {shown(root)} at {page} (Ctrl-C stops)"), flush=True)
        if not bound.is_loopback:
            print("Anyone who can reach this machine can read these runs.", flush=True)
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=2)
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InvalidValueError(
                f"Port {port} is in use, perhaps by another `stoker view`. "
                "Choose another with --port, or any free one with --port 0."
            ) from None
        raise InvalidValueError(
            f"Cannot listen on {host!r}, port {port}: {error}. Check --host and --port."
        ) from None
    # asyncio turns off Nagle's delay, 40 ms an answer, only if the socket names its protocol.
    return socket.socket(family, socket.SOCK_STREAM, protocol, listener.detach())


def _is_own_name(header: str, host: str) -> bool:
    """Whether a Host header names this server. A web site's name, pointed here, does not."""
    name = header.lower()
    name = name[1:].partition("]")[0] if name.startswith("[") else name.partition(":")[0]
    if _is_loopback(name) or name == host.lower():
        return True
    if _is_loopback(host):
        return False
    return _as_address(name) is not None or name == socket.gethostname().lower()


def _is_loopback(name: str) -> bool:
    address = _as_address(name)
    return address.is_loopback if address else name == "localhost"


def _as_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _span(request: Request) -> tuple[int, int]:
    return _step(request, "first", 0), _step(request, "last", LAST_STEP)


def _step(request: Request, name: str, default: int) -> int:
    try:
        return min(max(int(request.query_params.get(name, default)), 0), LAST_STEP)
    except ValueError:
        raise InvalidValueError(f"{name} must be a whole number of steps.") from None


def _json(data: Any, status: int = 200) -> Response:
    return Response(to_strict_json(data), status, media_type="application/json")


def _refusal(request: Request, error: Exception) -> Response:
    body = {"error": str(error)}
    if isinstance(error, MissingRunError | MissingKeyError):
        return _json(body, 404)
    return _json(body, 400 if isinstance(error, InvalidValueError) else 409)
