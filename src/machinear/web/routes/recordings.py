"""Listing, uploading, renaming, deleting, drawing and playing recordings."""

import os
import secrets
from dataclasses import asdict
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Body, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from machinear.core import InputError, Row
from machinear.io.clips import is_recording
from machinear.io.loggers import is_logger_file
from machinear.web.routes import (
    RECORDING_BODY,
    Channel,
    FormatterDependency,
    RecordingId,
    Seconds,
    WorkspaceDependency,
    receive_file,
)
from machinear.web.workspace import audio, recycle_bin, side_files
from machinear.web.workspace.annotations import rename_in_errors
from machinear.web.workspace.directory import Workspace, get_version_tag, is_generated_directory

router = APIRouter(tags=["Recordings"])


@router.get("/recordings")
def list_recordings(workspace: WorkspaceDependency) -> list[Row]:
    """List every recording with its `path`, `id`, `bytes` and when it was `modified`.

    `own` names the directory of one that the app or a monitor saved. Such a directory counts as data only if named.
    """

    @cache
    def find_generated_ancestor(directory: Path) -> str | None:
        if directory == workspace.root:
            return None
        if is_generated_directory(directory):
            return workspace.get_relative_name(directory)
        return find_generated_ancestor(directory.parent)

    paths = workspace.list_recordings()
    return [
        {
            "path": name,
            "id": recording_id,
            "bytes": status.st_size,
            "modified": status.st_mtime,
            "own": find_generated_ancestor(path.parent),
        }
        for path, status, (name, recording_id) in zip(
            paths, map(os.stat, paths), workspace.get_recording_ids(paths).items()
        )
    ]


@router.get("/recordings/{path:path}")
def describe_recording(
    path: str, workspace: WorkspaceDependency, format_message: FormatterDependency, id: RecordingId = None
) -> Row:
    """Return a recording's `id`, length, rate and channels, and the layout of its tiles."""
    recording = workspace.get_recording(path, id)
    info = audio.get_recording_info(recording)
    return asdict(info) | {
        "path": workspace.get_relative_name(recording),
        "id": workspace.get_recording_id(recording),
        "columns": audio.TILE_COLUMNS,
        "db_per_step": audio.DB_PER_STEP,
        "notes": list(map(format_message, info.notes)),
    }


@router.post("/recordings/{path:path}", status_code=HTTPStatus.CREATED, openapi_extra=RECORDING_BODY)
async def upload_recording(
    path: str, request: Request, workspace: WorkspaceDependency, formatter: FormatterDependency
) -> Row:
    """Add the body as a recording, and return its `path`. Nothing is replaced: a name that is taken gets a number."""
    target = workspace.resolve_name(path)
    if not (is_recording(target.name) or is_logger_file(target.name)):
        raise InputError(f"{target.name} is not named like a recording. Upload sound, video or a logger's file.")
    temporary = workspace.root / f".upload-{secrets.token_hex(8)}{target.suffix}"
    try:
        await receive_file(request, temporary)
        name = await run_in_threadpool(_commit_upload, workspace, temporary, target)
        return await run_in_threadpool(describe_recording, name, workspace, formatter)
    finally:
        temporary.unlink(missing_ok=True)


def _commit_upload(workspace: Workspace, temporary: Path, target: Path) -> str:
    with rename_in_errors(temporary, target.name):
        audio.get_recording_info(temporary)
    with open(temporary, "rb+") as file:
        os.fsync(file.fileno())
    with workspace.lock:
        return workspace.get_relative_name(side_files.add_recording(workspace, temporary, target, secrets.token_hex(8)))


@router.patch("/recordings/{path:path}")
def rename_recording(
    path: str, to: Annotated[str, Body(embed=True)], workspace: WorkspaceDependency, id: RecordingId = None
) -> Row:
    """Rename or move a recording with its side files. Nothing is replaced."""
    with workspace.lock:
        side_files.rename_recording(workspace, workspace.get_recording(path, id), to)
    return {"path": to}


@router.delete("/recordings/{path:path}")
def delete_recording(path: str, workspace: WorkspaceDependency, id: RecordingId = None) -> Row:
    """Move a recording and its side files into the bin, and return the bin's entry."""
    with workspace.lock:
        return recycle_bin.discard_recording(workspace, workspace.get_recording(path, id))


@router.get("/tiles/{path:path}", response_class=Response)
def get_spectrogram_tile(
    path: str,
    level: Annotated[int, Query(ge=0, le=36, description="A column covers 2 ** level samples.")],
    index: Annotated[int, Query(ge=0, le=1 << 40, description="The tile's number, from 0.")],
    workspace: WorkspaceDependency,
    channel: Channel = None,
    version: Annotated[str, Query(description="The recording's `stamp`, which lets a browser cache the tile.")] = "",
    id: RecordingId = None,
) -> Response:
    """Return `columns` columns of `window / 2` bytes, low band first. A byte counts `db_per_step` below full scale."""
    recording = workspace.get_recording(path, id)
    headers = {"Cache-Control": "private, max-age=86400"} if version == get_version_tag(recording) else None
    tile = audio.compute_tile(recording, level, index, channel)
    return Response(tile, headers=headers, media_type="application/octet-stream")


@router.get("/sound/{path:path}", response_class=Response)
def get_excerpt(
    path: str,
    start: Seconds,
    end: Seconds,
    workspace: WorkspaceDependency,
    channel: Channel = None,
    gain_db: Annotated[float | None, Query(ge=-60, le=80, description="Default: a level fit for listening.")] = None,
    id: RecordingId = None,
) -> Response:
    """Return up to a minute of one channel as a WAV file."""
    excerpt = audio.encode_excerpt(workspace.get_recording(path, id), start, end, channel, gain_db)
    return Response(excerpt, media_type="audio/wav")
