"""Access control: only the app's own pages and non-browser clients are served, and with tokens only their holders."""

import ipaddress
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from machinear.web.auth.sessions import SessionManager

MAX_UPLOAD_BYTES = 16 << 30  # A day of stereo 48 kHz audio at 16 bits.
MAX_JSON_BYTES = 32 << 20  # Holds the labels of a recording with the maximum number of events.
_MAX_SIGN_IN_BYTES = 1 << 20  # This route needs no token, so anyone can make the server parse this much.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; font-src 'self'; img-src 'self'; "
    "media-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; style-src 'self'"
)
REPORT_POLICY = "sandbox; default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
_SECURITY_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_PUBLIC_ROUTES = (("GET", "/api/health"), ("POST", "/api/session"))


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is ``localhost`` or a loopback address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class GuardMiddleware:
    """Rejects unauthorized and oversized requests before routing, and adds security headers to every response.

    It sets ``request.state.user`` to the name of the request's token, or to None.
    """

    def __init__(self, app: ASGIApp, sessions: SessionManager | None) -> None:
        self._app = app
        self._sessions = sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        limit_bytes = _get_body_limit(request.method, scope["path"])
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            _check_body_size(received_bytes, limit_bytes)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        app = self._app
        try:
            self._check_origin(request)
            request.state.user = self._authenticate_user(request)
            _check_body_size(int(request.headers.get("content-length", 0)), limit_bytes)
        except HTTPException as error:
            app = JSONResponse({"detail": error.detail}, error.status_code)
        await app(scope, receive_within_limit, send_with_headers)

    def _check_origin(self, request: Request) -> None:
        headers = request.headers
        host = headers.get("host", "")
        # A site can point its own name at this machine (DNS rebinding). With tokens that is harmless.
        if not self._sessions and not _is_loopback_header(host):
            message = "This server answers only as localhost. To reach it by another name, give it a token."
            raise HTTPException(HTTPStatus.FORBIDDEN, message)
        is_same_origin = headers.get("origin") in (None, f"http://{host}", f"https://{host}")
        is_same_site = headers.get("sec-fetch-site") in (None, "none", "same-origin") or request.scope["path"] == "/"
        if not (is_same_origin and is_same_site):
            raise HTTPException(HTTPStatus.FORBIDDEN, "Other sites' pages cannot use this server.")

    def _authenticate_user(self, request: Request) -> str | None:
        path = request.scope["path"]
        if not self._sessions or not path.startswith("/api/") or (request.method, path) in _PUBLIC_ROUTES:
            return None
        credential = self._sessions.authenticate_request(request)
        if not credential:
            message = "This server needs its token. Send the header 'Authorization: Bearer TOKEN'."
            raise HTTPException(HTTPStatus.UNAUTHORIZED, message)
        return credential.user


def _is_loopback_header(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname)
    except ValueError:
        return False


def _get_body_limit(method: str, path: str) -> int:
    if path == "/api/session":
        return _MAX_SIGN_IN_BYTES
    is_prediction = path.startswith("/api/models/") and path.endswith("/predict")
    is_upload = method == "POST" and (is_prediction or path.startswith("/api/recordings/"))
    return MAX_UPLOAD_BYTES if is_upload else MAX_JSON_BYTES


def _check_body_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        message = f"The limit for this request is {limit_bytes >> 20} MiB."
        if limit_bytes == MAX_UPLOAD_BYTES:
            message = f"The limit for an upload is {limit_bytes >> 30} GiB. Copy a larger recording into the folder."
        raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, message)
