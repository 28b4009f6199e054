"""Tokens and browser sessions. Each browser has its own cookie, which survives a restart but not a sign-out."""

import hmac
import secrets
import time
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from starlette.requests import Request

from machinear.core import InputError
from machinear.io.files import read_text
from machinear.web.workspace.directory import Workspace

SESSION_LIFETIME_S = 30 * 86_400  # A wall display then signs in about once a month.
MIN_TOKEN_LENGTH = 16  # Random characters: too many to guess over a network.
_MAX_USER_NAME_LENGTH = 64  # As for a sensor's name.


@dataclass(frozen=True, slots=True)
class Credential:
    """A token, and the `user` whom the audit trail names for it; None for the shared token."""

    user: str | None
    token: str = field(repr=False)


def read_named_tokens(path: Path) -> dict[str, str]:
    """Return the ``name = "token"`` pairs of a TOML file."""
    try:
        tokens = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not valid TOML at line {error.lineno}. Write name = "token" on each line.'
        ) from None
    if not tokens or not all(isinstance(token, str) for token in tokens.values()):
        raise InputError(f'{path} must have a line name = "token" for each user. Quote a name that has a dot or space.')
    return tokens


def build_credentials(shared_token: str | None, named_tokens: Mapping[str, str] | None) -> list[Credential]:
    """Validate the tokens and return them as credentials. No error message contains a token."""
    credentials = [Credential(user, token) for user, token in (named_tokens or {}).items()]
    if shared_token is not None:
        credentials.append(Credential(None, shared_token))
    for credential in credentials:
        user = credential.user
        if user is not None and not (user.strip() and user.isprintable() and len(user) <= _MAX_USER_NAME_LENGTH):
            raise InputError(f"A token's name must be 1 to {_MAX_USER_NAME_LENGTH} printable characters, got {user!r}.")
        subject = f"The token of {user!r}" if user else "The token"
        if len(credential.token) < MIN_TOKEN_LENGTH or not all("!" <= char <= "~" for char in credential.token):
            raise InputError(
                f"{subject} must be {MIN_TOKEN_LENGTH} or more printable ASCII characters, with no spaces."
            )
        if sum(other.token == credential.token for other in credentials) > 1:
            raise InputError(f"{subject} is the same as another. Give each user a different token.")
    return credentials


class SessionManager:
    """Authenticates requests by a bearer token or by a cookie.

    A cookie is ``EXPIRY-RANDOM.SIGNATURE``, signed with its user's token, so changing a token ends that user's
    sessions. A signed-out session is recorded as an empty file in the workspace until it expires.
    """

    def __init__(self, credentials: list[Credential], workspace: Workspace) -> None:
        self._workspace = workspace
        # The name depends on the token and the workspace, because all ports of a host share their cookies.
        self._cookie_names = {one: f"machinear-{self._sign(one, 'name')[:8]}" for one in credentials}
        self._revoked_directory = workspace.root / ".signed-out"
        self._revoked_sessions: set[str] = set()

    def find_credential(self, token: str) -> Credential | None:
        """Return the credential that has `token`."""
        return next((one for one in self._cookie_names if _compare_secrets(token.strip(), one.token)), None)

    def authenticate_request(self, request: Request) -> Credential | None:
        """Return the credential that a request's Authorization header or cookie proves."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        credential = self.find_credential(token) if scheme.lower() == "bearer" else None
        return credential or next(iter(self._find_sessions(request)), None)

    def create_session(self, credential: Credential) -> tuple[str, str]:
        """Return the name and the value of a new session's cookie."""
        session = f"{int(time.time()) + SESSION_LIFETIME_S}-{secrets.token_hex(16)}"
        return self._cookie_names[credential], f"{session}.{self._sign(credential, session)}"

    def revoke_sessions(self, request: Request) -> list[str]:
        """End the sessions in a request's cookies, and return the names of those cookies."""
        sessions = self._find_sessions(request)
        self._revoked_sessions.update(sessions.values())  # Takes effect even if the workspace is read-only.
        for session in sessions.values():
            self._workspace.require_inside(self._revoked_directory).mkdir(exist_ok=True)
            (self._revoked_directory / session).touch()
            for path in self._revoked_directory.glob("[0-9]*-*"):
                if _is_expired(path.name):
                    path.unlink(missing_ok=True)
        return [self._cookie_names[credential] for credential in sessions]

    def _find_sessions(self, request: Request) -> dict[Credential, str]:
        """Return the valid sessions in a request's cookies."""
        sessions = {}
        for credential, cookie_name in self._cookie_names.items():
            session, _, signature = request.cookies.get(cookie_name, "").partition(".")
            if not signature or not _compare_secrets(signature, self._sign(credential, session)):
                continue
            is_revoked = session in self._revoked_sessions or (self._revoked_directory / session).exists()
            if not is_revoked and not _is_expired(session):
                sessions[credential] = session
        return sessions

    def _sign(self, credential: Credential, text: str) -> str:
        message = f"{self._workspace.id} {text}".encode(errors="replace")
        return hmac.new(credential.token.encode(), message, "sha256").hexdigest()


def _compare_secrets(received: str, expected: str) -> bool:
    """Compare in constant time."""
    return hmac.compare_digest(received.encode(errors="replace"), expected.encode())


def _is_expired(session: str) -> bool:
    expiry = session.partition("-")[0]
    return not expiry.isdecimal() or int(expiry) < time.time()
