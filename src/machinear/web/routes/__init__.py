"""The HTTP API, with one module for each resource. This module has the parameters and dependencies that they share."""

import shutil
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from fastapi import Depends, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool

from machinear.core import InputError, Message, Row
from machinear.monitor.store import DATABASE_FILE_NAME, Store, is_store
from machinear.web.jobs.runner import Formatter, JobManager
from machinear.web.workspace.directory import NotFoundError, Workspace

_MIN_FREE_BYTES = 256 << 20  # An upload leaves this much of the disk for a monitor's store.
_MAX_INLINE_WRITE_BYTES = 16 << 20  # This much fits the disk's cache. Later writes may block, so they use a thread.

# For each command-line option that the app has: its key in a request, and the label of its field on the pages.
_OPTION_NAMES = {
    "--max-hz": ("max_hz", "Listen no higher than"),
    "--channel": ("channel", "Channel"),
    "--false-alarms": ("false_alarms", "False alarms to allow"),
    "--fully-labelled": ("fully_labelled", "They are labelled from start to end"),
    "--normal": ("normal", "Which of these are normal?"),
    "--clusters": ("clusters", "Number of groups"),
    "--recipe": ("recipe", "Recipe"),
    "--target": ("target", "Column to learn"),
    "--rpm": ("rpm", "Expected speed"),
    "--unit": ("unit", "Unit"),
    "--geometry": ("geometry", "Bearing"),
}
_SERVER_LABELS = {f"--{name}": f"the {name} option of “machinear serve”" for name in ("rate", "context", "tacho")}
_API_LABELS = _SERVER_LABELS | {flag: repr(key) for flag, (key, _) in _OPTION_NAMES.items()}
_PAGE_LABELS = _SERVER_LABELS | {flag: f"“{label}”" for flag, (_, label) in _OPTION_NAMES.items()}


async def _get_workspace(request: Request) -> Workspace:
    return request.app.state.workspace


async def _get_job_manager(request: Request) -> JobManager:
    return request.app.state.jobs


async def make_formatter(request: Request) -> Formatter:
    """Return a formatter whose advice names the pages' fields for a browser, and the API's keys for a program."""
    option_labels = _PAGE_LABELS if "referer" in request.headers else _API_LABELS
    workspace = request.app.state.workspace

    def format_message(message: object) -> str:
        text = message.message if isinstance(message, InputError) else message
        return workspace.strip_root(text.format_with_labels(option_labels) if isinstance(text, Message) else text)

    return format_message


WorkspaceDependency = Annotated[Workspace, Depends(_get_workspace)]
JobsDependency = Annotated[JobManager, Depends(_get_job_manager)]
FormatterDependency = Annotated[Formatter, Depends(make_formatter)]
Limit = Annotated[int, Query(ge=1, le=20_000)]
Channel = Annotated[int | None, Query(ge=1, description="The channel, from 1. Default: the first with sound.")]
Seconds = Annotated[float, Query(ge=0, le=1e10, allow_inf_nan=False)]
RECORDING_ID_DESCRIPTION = "The recording's `id`. With it the request follows a rename, and reaches no other recording."
RecordingId = Annotated[str | None, Query(max_length=64, description=RECORDING_ID_DESCRIPTION)]


def _get_store(workspace: WorkspaceDependency) -> Store:
    if not is_store(workspace.root):
        raise NotFoundError(
            "This folder is not a monitor's store. Serve the store, or add [web] to the monitor's settings."
        )
    workspace.require_inside(workspace.root / DATABASE_FILE_NAME)
    return Store(workspace.root)


StoreDependency = Annotated[Store, Depends(_get_store)]


def describe_file_body(description: str) -> Row:
    """Return the OpenAPI description of a request body that is a file."""
    content = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    return {"requestBody": {"required": True, "description": description, "content": content}}


RECORDING_BODY = describe_file_body("The recording's bytes.")


async def receive_file(request: Request, path: Path) -> None:
    """Write the request's body to `path`, in constant memory."""
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InputError("Send the recording itself as the body, not a form. With curl: --data-binary @take.wav")
    available_bytes = shutil.disk_usage(path.parent).free - _MIN_FREE_BYTES

    def require_space(size_bytes: int) -> None:
        if size_bytes > available_bytes:
            message = "The server's disk has no room for this recording. Free some space."
            raise HTTPException(HTTPStatus.INSUFFICIENT_STORAGE, message)

    require_space(int(request.headers.get("content-length", 0)))
    with open(path, "wb") as file:
        async for chunk in request.stream():
            require_space(file.tell() + len(chunk))
            if file.tell() < _MAX_INLINE_WRITE_BYTES:
                file.write(chunk)
            else:
                await run_in_threadpool(file.write, chunk)
