"""The web application, and a context manager that serves it on a thread."""

import secrets
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from http import HTTPStatus
from pathlib import Path

import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from machinear import __version__
from machinear.core import InputError
from machinear.io.files import PathLike
from machinear.web.auth.guard import CONTENT_SECURITY_POLICY, GuardMiddleware, is_loopback
from machinear.web.auth.sessions import SessionManager, build_credentials
from machinear.web.jobs.runner import JobManager
from machinear.web.routes import alarms, bin, jobs, labels, make_formatter, models, recordings, session, watch
from machinear.web.workspace.directory import ConflictError, NotFoundError, Workspace

_ERROR_STATUSES: dict[type, int] = {NotFoundError: HTTPStatus.NOT_FOUND, ConflictError: HTTPStatus.CONFLICT}
_MAX_VALIDATION_ERRORS = 3  # A list of events can fail once for each event.
_MMAP_THRESHOLD_BYTES = 30 << 20  # Just below the highest threshold that glibc adopts.
_STATIC_DIRECTORY = Path(__file__).with_name("static")
# Python would read these from the system, and on Windows any program may have registered scripts as text/plain.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml", ".woff2": "font/woff2"}


class _TypedStaticFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        if Path(path).suffix in _MEDIA_TYPES:
            response.headers["Content-Type"] = _MEDIA_TYPES[Path(path).suffix]
        return response


def create_app(directory: PathLike, token: str | None = None, tokens: Mapping[str, str] | None = None) -> FastAPI:
    """Return the ASGI application for `directory`. See `serving` for the tokens."""
    credentials = build_credentials(token, tokens)
    # FastAPI's documentation pages would load their scripts from another site.
    app = FastAPI(
        title="machinear", version=__version__, openapi_url="/api/openapi.json", docs_url=None, redoc_url=None
    )
    app.state.workspace = Workspace(directory)
    app.state.sessions = SessionManager(credentials, app.state.workspace) if credentials else None
    app.state.jobs = JobManager(app.state.workspace)
    for module in (recordings, labels, jobs, models, watch, alarms, bin, session):
        app.include_router(module.router, prefix="/api")
    for error_class in (InputError, OSError, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(error_class, _handle_error)
    app.add_api_route("/", _render_index, include_in_schema=False)
    app.mount("/static", _TypedStaticFiles(directory=_STATIC_DIRECTORY))
    app.add_middleware(GuardMiddleware, sessions=app.state.sessions)
    return app


def _render_index() -> HTMLResponse:
    nonce = secrets.token_urlsafe()  # For the style sheet that wavesurfer.js injects.
    page = (_STATIC_DIRECTORY / "index.html").read_text(encoding="utf-8").replace("{nonce}", nonce)
    return HTMLResponse(page, headers={"Content-Security-Policy": f"{CONTENT_SECURITY_POLICY} 'nonce-{nonce}'"})


async def _handle_error(request: Request, error: Exception) -> JSONResponse:
    """Return every failure as ``{"detail": "a sentence"}``."""
    status = _ERROR_STATUSES.get(type(error), HTTPStatus.UNPROCESSABLE_CONTENT)
    message: object = error
    if isinstance(error, RequestValidationError):
        details = error.errors()[:_MAX_VALIDATION_ERRORS]
        message = " ".join(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}." for detail in details)
    elif isinstance(error, OSError):
        status = HTTPStatus.INTERNAL_SERVER_ERROR
        message = f"{error.filename or 'A file'} cannot be used: {error.strerror}."
    format_message = await make_formatter(request)
    return JSONResponse({"detail": format_message(message)}, status)


@contextmanager
def serving(
    directory: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    tokens: Mapping[str, str] | None = None,
) -> Iterator[str]:
    """Serve `directory` on a thread until the block ends, and yield its URL.

    Args:
        directory: A directory of recordings, or a monitor's store.
        host: The address to listen on. Any but a loopback address requires a token.
        port: The TCP port; 0 selects a free one.
        token: A token that all users share.
        tokens: Tokens by user name. The audit trail records the name.
    """
    if token is None and not tokens and not is_loopback(host):
        raise InputError(
            f"Other computers can reach {host or 'that address'}, so the server needs a token: set MACHINEAR_TOKEN "
            f"(or 'token' under [web]) to a secret of your own, such as {secrets.token_urlsafe(18)}"
        )
    # Freeing a large block raises glibc's mmap threshold, so that requests reuse heap memory for their arrays.
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)
    app = create_app(directory, token, tokens)
    with _create_listener(host, port) as listener:
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=3
        )
        server = uvicorn.Server(config)
        # The context holds the caller's acquisition settings, such as the sample rate of logger files.
        thread = threading.Thread(
            target=server.run, args=([listener],), name="web", daemon=True, context=copy_context()
        )
        url_host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        if ":" in url_host:
            url_host = f"[{url_host}]"
        thread.start()
        try:
            yield f"http://{url_host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
            app.state.jobs.close()


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {reason}. Choose another port or address.") from None
    # Without TCP_NODELAY, each small response waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
