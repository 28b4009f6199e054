"""The server itself: its health, its workspace, and signing in and out."""

from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Body, HTTPException, Request, Response

from machinear import __version__
from machinear.core import Row
from machinear.monitor.store import is_store
from machinear.web.auth.guard import MAX_UPLOAD_BYTES
from machinear.web.auth.sessions import SESSION_LIFETIME_S
from machinear.web.routes import WorkspaceDependency

router = APIRouter(tags=["Server"])


@router.get("/health")
async def get_health() -> Row:
    """Answer while the server is up. This route needs no token."""
    return {"status": "ok", "version": __version__}


@router.get("/folder")
def describe_workspace(workspace: WorkspaceDependency, request: Request) -> Row:
    """Return the served directory's `name`, whether it is a monitor's `store`, and the `user` of a named token."""
    return {
        "name": workspace.strip_root(workspace.root.name),
        "id": workspace.id,
        "store": is_store(workspace.root),
        "token": bool(request.app.state.sessions),
        "user": request.state.user,
        "max_upload_bytes": MAX_UPLOAD_BYTES,
        "version": __version__,
    }


@router.post("/session", status_code=HTTPStatus.NO_CONTENT)
def sign_in(token: Annotated[str, Body(embed=True)], request: Request, response: Response) -> None:
    """Exchange a token for a browser's cookie. Programs send `Authorization: Bearer TOKEN` instead."""
    sessions = request.app.state.sessions
    if not sessions:
        return
    credential = sessions.find_credential(token)
    if not credential:
        raise HTTPException(HTTPStatus.UNAUTHORIZED, "That is not this server's token.")
    sessions.revoke_sessions(request)
    name, value = sessions.create_session(credential)
    is_https = request.headers.get("origin", "").startswith("https:")
    response.set_cookie(name, value, SESSION_LIFETIME_S, httponly=True, samesite="strict", secure=is_https)


@router.delete("/session", status_code=HTTPStatus.NO_CONTENT)
def sign_out(request: Request, response: Response) -> None:
    """End this browser's session. Its cookie, and any copy of it, no longer works."""
    if request.app.state.sessions:
        for cookie_name in request.app.state.sessions.revoke_sessions(request):
            response.delete_cookie(cookie_name)
