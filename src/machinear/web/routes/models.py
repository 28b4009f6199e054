"""The workspace's models and training tables, and prediction on an uploaded recording."""

import tempfile
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Body, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse

from machinear.core import InputError, Row, feedback
from machinear.runtime.model import Model
from machinear.web.auth.guard import REPORT_POLICY
from machinear.web.jobs.evaluations import list_outliers, read_summary
from machinear.web.jobs.runner import Formatter
from machinear.web.routes import (
    RECORDING_BODY,
    FormatterDependency,
    WorkspaceDependency,
    describe_file_body,
    receive_file,
)
from machinear.web.routes.labels import BodyDependency
from machinear.web.workspace import recycle_bin, tables
from machinear.web.workspace.annotations import rename_in_errors, replace_path
from machinear.web.workspace.directory import NotFoundError, get_model_paths

router = APIRouter(tags=["Models"])
_MIN_EVERY_S = 0.05  # Bounds the rows of one response.
_UPLOAD_NAME = "The recording"


@router.get("/models")
def list_models(workspace: WorkspaceDependency, format_message: FormatterDependency) -> list[Row]:
    """List each model with its `card` and `evaluation`, or with the `error` that prevents it from loading."""
    models = []
    for name in workspace.list_model_names():
        try:
            models.append(describe_model(name, workspace))
        except InputError as error:
            models.append({"name": name, "error": format_message(error)})
    return models


@router.get("/recipes")
def list_recipes() -> dict[str, list[str]]:
    """List the methods for each kind of model."""
    from machinear.tasks.base import TASK_PACKAGES, import_task_class

    return {kind: list(import_task_class(kind).recipes) for kind in TASK_PACKAGES}


@router.get("/tables")
def list_tables(workspace: WorkspaceDependency) -> list[Row]:
    """List the tables that a model can be trained from, each with its `columns`."""
    return tables.list_tables(workspace)


@router.post("/tables/{path:path}", status_code=HTTPStatus.CREATED, openapi_extra=describe_file_body("The table."))
def upload_table(path: str, content: BodyDependency, workspace: WorkspaceDependency) -> Row:
    """Add a table, whose paths are relative to its own directory. A name that is taken gets a number."""
    return {"path": tables.add_table(workspace, path, content)}


@router.get("/adaptation/{name:path}")
def describe_adaptation(name: str, workspace: WorkspaceDependency) -> Row:
    """Return whether a model `can_adapt`, and the `min_pieces` of `piece_s` seconds that it needs for that."""
    from machinear.tasks.detection.adaptation import MIN_PIECE_COUNT

    model = workspace.load_model(name)
    can_adapt = model.kind == "detector" and model.can_adapt  # type: ignore[attr-defined]
    return {"can_adapt": can_adapt, "piece_s": model.row_duration_s, "min_pieces": MIN_PIECE_COUNT}


@router.post("/models/{name:path}/predict", openapi_extra=RECORDING_BODY)
async def predict_upload(
    name: str,
    request: Request,
    workspace: WorkspaceDependency,
    formatter: FormatterDependency,
    channel: Annotated[int | str | None, Query(union_mode="left_to_right", description="By number or name.")] = None,
    every: Annotated[float | None, Query(ge=_MIN_EVERY_S, le=1e9, description="Seconds in each row.")] = None,
    format: Annotated[str, Query(pattern=r"^\w{0,8}$", description="For a logger's file, such as csv or mat.")] = "",
) -> JSONResponse:
    """Run a model on the recording in the body, which is not stored. Returns the `rows` of `predict`, and `notes`."""
    model = await run_in_threadpool(workspace.load_model, name)
    if every and model.finds_events:
        raise InputError(f"'every' does not apply to a {model.kind} model, which gives a row for each event.")
    with tempfile.TemporaryDirectory() as directory:
        recording = Path(directory, f"recording.{format}".rstrip("."))
        await receive_file(request, recording)
        return await run_in_threadpool(_predict_file, model, recording, channel, every, formatter)


def _predict_file(
    model: Model, recording: Path, channel: int | str | None, every_s: float | None, format_message: Formatter
) -> JSONResponse:
    with rename_in_errors(recording, _UPLOAD_NAME), feedback.use_listener(feedback.Collector()) as collector:
        rows = model.predict(recording, channel=channel, every_s=every_s)
        if collector.failures:
            raise collector.failures[0]
    for row in rows:
        del row["path"]
    notes = [format_message(replace_path(note, recording, _UPLOAD_NAME)) for note in collector.notes]
    return JSONResponse({"rows": rows, "notes": notes})


@router.get("/models/{name:path}/file", response_class=FileResponse)
def download_model(name: str, workspace: WorkspaceDependency) -> FileResponse:
    """Return the model's `.ear` file."""
    path = workspace.get_model_file(name)
    return FileResponse(path, media_type="application/octet-stream", filename=path.name)


@router.get("/models/{name:path}/report", response_class=FileResponse)
def get_evaluation_report(name: str, workspace: WorkspaceDependency) -> FileResponse:
    """Return the full report of the evaluation that followed the model's training."""
    path = workspace.get_model_file(name)
    summary = read_summary(workspace, path)
    report_file = workspace.require_inside(get_model_paths(path)[2])
    if not (summary and summary.get("report", True) and report_file.is_file()):
        raise NotFoundError(f"{name} has no evaluation report. Only a model that is trained here gets one.")
    return FileResponse(report_file, headers={"Content-Security-Policy": REPORT_POLICY}, media_type="text/html")


@router.get("/models/{name:path}")
def describe_model(name: str, workspace: WorkspaceDependency) -> Row:
    """Return a model's `card`, its `evaluation` here or null, and the `outliers` that training left out."""
    model = workspace.load_model(name)
    path = workspace.get_model_file(name)
    summary = read_summary(workspace, path)
    recording_ids = (summary or {}).get("recording_ids", {})
    return {
        "name": name,
        "path": workspace.get_relative_name(path),
        "modified": path.stat().st_mtime,
        "card": {key: value for key, value in model.card().items() if key != "outliers"},
        "evaluation": summary,
        "outliers": workspace.resolve_renames(list_outliers(workspace, model), recording_ids),
    }


@router.patch("/models/{name:path}")
def rename_model(
    name: str, to: Annotated[str, Body(embed=True, min_length=1, max_length=150)], workspace: WorkspaceDependency
) -> Row:
    """Rename a model and its evaluation. Nothing is replaced."""
    workspace.rename_model(name, to)
    return {"name": to}


@router.delete("/models/{name:path}")
def delete_model(name: str, workspace: WorkspaceDependency) -> Row:
    """Move a model and its evaluation into the bin, and return the bin's entry."""
    return recycle_bin.discard_model(workspace, name)
