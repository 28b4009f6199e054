"""A recording's labels, proposals and other side files."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field, StringConstraints

from machinear.core import InputError, Row, Segment, feedback
from machinear.io.annotations.files import find_label_file
from machinear.io.annotations.proposals import select_reviewed_spans
from machinear.web.jobs.runner import Formatter
from machinear.web.routes import FormatterDependency, RecordingId, WorkspaceDependency, describe_file_body
from machinear.web.workspace import annotations
from machinear.web.workspace.directory import NotFoundError, Workspace

router = APIRouter(tags=["Labels"])
MAX_EVENTS = 200_000  # Keeps a request within the limit for JSON bodies.


async def _read_body(request: Request) -> bytes:
    return await request.body()


Time = Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)]
LabelName = Annotated[str, StringConstraints(strip_whitespace=True, max_length=1000)]
FileName = Annotated[str, Query(max_length=300, description="The name of the uploaded file.")]
BodyDependency = Annotated[bytes, Depends(_read_body)]


class TimeSpan(BaseModel):
    start: Time
    end: Time


class Event(TimeSpan):
    label: Annotated[LabelName, Field(min_length=1)]

    def to_segment(self) -> Segment:
        return Segment(self.start, self.end, self.label)


class LabelsRequest(BaseModel):
    version: str = Field(description="The `version` on which these labels are based.")
    events: list[Event] = Field(max_length=MAX_EVENTS)
    rejected: list[TimeSpan] | None = Field(None, max_length=MAX_EVENTS, description="Default: unchanged.")
    hidden: list[Event] | None = Field(
        None, max_length=MAX_EVENTS, description="Points and nested labels. Default: unchanged."
    )
    renamed: list[Event] = Field([], max_length=MAX_EVENTS, description="Proposals, by their times, with a new label.")


@router.get("/labels/{path:path}")
def get_labels(
    path: str, workspace: WorkspaceDependency, formatter: FormatterDependency, id: RecordingId = None
) -> Row:
    """Return the `events` and `hidden` labels, the `proposals` and those `rejected`, and the `checked` spans."""
    return _describe_labels(workspace, workspace.get_recording(path, id), formatter)


@router.put("/labels/{path:path}")
def save_labels(
    path: str,
    body: LabelsRequest,
    workspace: WorkspaceDependency,
    formatter: FormatterDependency,
    id: RecordingId = None,
) -> Row:
    """Replace the labels atomically. The status is 409 if they have changed since `version` was read."""
    events = [event.to_segment() for event in body.events]
    rejected = None if body.rejected is None else [(span.start, span.end) for span in body.rejected]
    hidden = None if body.hidden is None else [label.to_segment() for label in body.hidden]
    if any(end_s <= start_s for start_s, end_s in rejected or ()):
        raise InputError("A rejected span must end after it starts.")
    if any(label.end_s < label.start_s for label in hidden or ()):
        raise InputError("A hidden label cannot end before it starts.")
    with workspace.lock, feedback.use_listener(feedback.Collector()):
        recording = workspace.get_recording(path, id)
        annotations.save_annotations(workspace, recording, body.version, events, rejected, hidden)
        annotations.relabel_proposals(recording, {(event.start, event.end): event.label for event in body.renamed})
        return _describe_labels(workspace, recording, formatter)


@router.get("/label-names/{path:path}")
def list_label_names(path: str, workspace: WorkspaceDependency, id: RecordingId = None) -> list[str]:
    """List the labels in use in a recording's directory."""
    return annotations.list_label_names(workspace, workspace.get_recording(path, id).parent)


@router.get("/label-files/{path:path}", response_class=FileResponse)
def download_label_file(path: str, workspace: WorkspaceDependency, id: RecordingId = None) -> FileResponse:
    """Return a recording's label file."""
    file = find_label_file(workspace.get_recording(path, id))
    if not file:
        raise NotFoundError(f"{path} has no labels yet.")
    return FileResponse(workspace.require_inside(file), media_type="application/octet-stream", filename=file.name)


@router.put("/label-files/{path:path}", openapi_extra=describe_file_body("The label file's bytes."))
def upload_label_file(
    path: str,
    content: BodyDependency,
    workspace: WorkspaceDependency,
    formatter: FormatterDependency,
    name: FileName = "labels.txt",
    id: RecordingId = None,
) -> Row:
    """Make any labelling tool's export a recording's label file. The previous one goes into the bin."""
    with workspace.lock:
        recording = workspace.get_recording(path, id)
        annotations.add_side_file(workspace, recording, name, content, recording.name, labels_only=True)
        return _describe_labels(workspace, recording, formatter)


@router.put("/side-files/{path:path}", openapi_extra=describe_file_body("The file's bytes."))
def upload_side_file(
    path: str,
    content: BodyDependency,
    workspace: WorkspaceDependency,
    formatter: FormatterDependency,
    name: FileName,
    uploaded_as: Annotated[str, Query(max_length=300, description="The recording's name on the client.")] = "",
    id: RecordingId = None,
) -> Row:
    """Attach a file to a recording. Returns the labels, and what the file `holds`: labels, proposals or other.

    Only labels replace labels. A log or notes are stored beside the recording.
    """
    with workspace.lock:
        recording = workspace.get_recording(path, id)
        content_kind = annotations.add_side_file(workspace, recording, name, content, uploaded_as or recording.name)
        return _describe_labels(workspace, recording, formatter) | {"holds": content_kind}


def _describe_labels(workspace: Workspace, recording: Path, format_message: Formatter) -> Row:
    with feedback.use_listener(feedback.Collector()) as collector:
        current = annotations.read_annotation_set(workspace, recording)
    with feedback.use_listener(feedback.Collector()):
        reviewed = select_reviewed_spans([current.span], in_progress=True) if current.has_user_input else []
    return {
        "path": workspace.get_relative_name(recording),
        "file": current.file and workspace.get_relative_name(current.file),
        "version": current.version,
        "events": list(map(_describe_segment, current.span.events)),
        "hidden": list(map(_describe_segment, current.hidden)),
        "duration_s": current.span.end_s,
        "proposals": current.proposals.rows,
        "unanswered": len(current.proposals.find_unreviewed(current.span.events)),
        "rejected": [{"start": start_s, "end": end_s} for start_s, end_s in current.proposals.rejected],
        "checked": [{"start": span.start_s, "end": span.end_s} for span in reviewed],
        "notes": list(map(format_message, collector.notes)),
    }


def _describe_segment(segment: Segment) -> Row:
    return {"start": segment.start_s, "end": segment.end_s, "label": segment.label}
