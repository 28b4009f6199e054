"""Starting, polling and cancelling jobs, and acting on their results."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

from fastapi import APIRouter, Depends, Response
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from machinear.core import InputError, Row, feedback
from machinear.io.tables import write_table
from machinear.runtime.model import AlarmBasis
from machinear.web.jobs import clustering, diagnosis
from machinear.web.jobs.runner import Job
from machinear.web.routes import RECORDING_ID_DESCRIPTION, FormatterDependency, JobsDependency, WorkspaceDependency
from machinear.web.routes.labels import LabelName
from machinear.web.workspace.directory import ConflictError, Workspace

if TYPE_CHECKING:
    from machinear.web.jobs.training_data import Selection

router = APIRouter(tags=["Jobs"], prefix="/jobs")
Threshold = Annotated[float | None, Field(gt=0, description="Default: the model's own.")]


class JobRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    channel: PositiveInt | str | None = Field(None, description="By number from 1, or by a logger's name for it.")


class DataRequest(JobRequest):
    kind: Literal["segmenter", "classifier", "detector", "cycle", "regressor"]
    data: list[str] = Field(
        [],
        description='Directories or recordings; "" is all. Generated directories count only if named. A segmenter '
        "learns their label files; a detector or a cycle model, their healthy sound; a classifier, see `classes_from`.",
    )
    table: str | None = Field(None, description="In place of `data`: a table in the served directory.")
    target: str | None = Field(None, description="The table's column to learn.")
    classes_from: Literal["directories", "labels"] | None = Field(
        None,
        description="A classifier's classes. Default: directories, unless `data` is one directory in which most "
        "recordings have a label file.",
    )
    faulty: list[str] = Field([], description="Recordings of faults, on which a detector or cycle model is tested.")
    normal: list[str] | None = Field(None, description="The classes that are healthy. Default: by name.")

    @model_validator(mode="after")
    def require_one_source(self) -> Self:
        if bool(self.data) == bool(self.table):
            raise ValueError("give either 'data' or 'table'")
        if (self.table and self.faulty) or (self.data and self.target):
            raise ValueError("'faulty' applies only to 'data', and 'target' only to 'table'")
        return self

    def make_selection(self, workspace: Workspace) -> Selection:
        from machinear.web.jobs.training_data import Selection

        return Selection(workspace, **self.model_dump(include=DataRequest.model_fields.keys() - {"channel"}))


class TrainRequest(DataRequest):
    name: str = Field(min_length=1, max_length=150)
    propose: list[str] = Field([], description="Recordings in which a segmenter then proposes events.")
    recipe: str = "default"
    max_hz: float | None = Field(None, gt=0)
    false_alarms: float = Field(
        0.01, gt=0, le=0.5, description="The fraction of normal sound that a detector may flag."
    )
    fully_labelled: bool = Field(False, description="Take all unlabelled sound in a labelled recording as background.")
    replace: bool = Field(False, description="Replace a model of the same name, which goes into the bin.")


class RecordingRequest(JobRequest):
    path: str
    id: str | None = Field(None, description=RECORDING_ID_DESCRIPTION)

    def resolve_recording(self, workspace: Workspace) -> Path:
        """Return the recording, and set `path` to its current name."""
        recording = workspace.get_recording(self.path, self.id)
        self.path = workspace.get_relative_name(recording)
        return recording


class ProposeRequest(RecordingRequest):
    model: str


class DiagnoseRequest(ProposeRequest):
    threshold: Threshold = None
    as_unit: bool = Field(False, description="For a detector: give the verdict of `inspect`.")


class AnalyzeRequest(RecordingRequest):
    start: float = Field(0.0, ge=0, le=1e9, description="In seconds.")
    end: float | None = Field(None, gt=0, le=1e9, description="In seconds. Default: the end of the recording.")
    rpm: float | None = Field(None, gt=0, description="The expected speed, which is tested against other candidates.")
    unit: str | None = Field(None, description="`g`, `m/s2`, `mm/s` or `Pa`.")
    sensitivity: float | str | None = Field(None, description="The sample value per `unit`, or text such as `100mV/g`.")
    geometry: str | None = Field(None, description="A bearing's number, such as `6205`, or its dimensions.")


class InspectRequest(JobRequest):
    model: str
    data: list[str] = Field(min_length=1, description="Directories or recordings. Each recording is one unit.")
    threshold: Threshold = None


class AdaptRequest(JobRequest):
    model: str
    data: list[str] = Field(min_length=1, description="Directories or recordings, all of which are normal.")
    faulty: list[str] = Field([], description="Faults that must still be detected, besides those it was tested on.")


class DiscoverRequest(JobRequest):
    data: list[str] = Field(min_length=1, description='Directories ("" is all) or recordings.')
    clusters: int | None = Field(None, ge=1, description="The number of groups. Default: estimated from the sounds.")


class ClusterNamesRequest(BaseModel):
    names: dict[str, LabelName] = Field(description='The label of each `cluster`; `""` is background.')
    overwrite: bool = Field(False, description="Also replace labels that a user made. The label files go into the bin.")


@dataclass
class JobContext:
    """The dependencies of a route that starts a job."""

    workspace: WorkspaceDependency
    jobs: JobsDependency
    format_message: FormatterDependency

    def start_job(self, kind: str, body: BaseModel, work: Callable[[Job], None], recordings: Iterable[Path]) -> Row:
        return self.jobs.start_job(kind, body.model_dump(), work, recordings, self.format_message)


ContextDependency = Annotated[JobContext, Depends()]


@router.post("/classes")
def list_classes(body: DataRequest, workspace: WorkspaceDependency) -> list[Row]:
    """List the classes that training would use, and whether each is `normal`: null if the request must say."""
    from machinear.web.jobs import training_data

    with feedback.use_listener(feedback.Collector()):
        classes = training_data.list_classes(body.make_selection(workspace))
    return [{"name": item.name, "recordings": len(item.recordings), "normal": item.is_normal} for item in classes]


@router.post("/train", status_code=HTTPStatus.ACCEPTED)
def start_training(body: TrainRequest, context: ContextDependency) -> Row:
    """Train a model, evaluate it on held-out sound, and save it. The result has `model` and `evaluation`."""
    from machinear.web.jobs.training import train_model

    workspace = context.workspace
    selection = body.make_selection(workspace)
    proposed = workspace.expand_recordings(body.propose)
    recordings = [*selection.list_recordings(), *proposed]
    options = body.model_dump() | {"propose": list(map(workspace.get_relative_name, proposed))}
    with workspace.lock:
        competing = [
            job for job in context.jobs.list_unfinished_jobs() if job.status["request"].get("name") == body.name
        ]
        if (workspace.resolve_model_name(body.name).exists() or competing) and not body.replace:
            raise ConflictError(f"There is already a model named {body.name!r}. Choose another name, or replace it.")
        for job in competing:
            job.cancellation.set()
        return context.start_job("train", body, partial(train_model, body.name, selection, options), recordings)


@router.post("/propose", status_code=HTTPStatus.ACCEPTED)
def start_proposing(body: ProposeRequest, context: ContextDependency) -> Row:
    """Let a segmenter propose the events in a recording. They appear with its labels."""
    from machinear.web.jobs.training import propose_events

    model = context.workspace.load_model(body.model)
    if model.alarm_basis is not AlarmBasis.EVENT:
        raise InputError(f"{body.model} is a {model.kind}, and only a segmenter proposes events.")
    recording = body.resolve_recording(context.workspace)
    return context.start_job("propose", body, partial(propose_events, model, [body.path], body.channel), [recording])


@router.post("/diagnose", status_code=HTTPStatus.ACCEPTED)
def start_diagnosis(body: DiagnoseRequest, context: ContextDependency) -> Row:
    """Run a model on a recording. The result has its `rows`, a `headline`, `findings`, and a cycle model's `steps`."""
    model = context.workspace.load_model(body.model)
    if body.threshold is not None:
        if model.alarm_basis is not AlarmBasis.SCORE:
            raise InputError(f"{body.model} is a {model.kind}, which has no threshold.")
        model = model.with_threshold(body.threshold)  # type: ignore[attr-defined]
    recording = body.resolve_recording(context.workspace)
    work = partial(diagnosis.diagnose_recording, model, body.model_dump())
    return context.start_job("diagnose", body, work, [recording])


@router.post("/analyze", status_code=HTTPStatus.ACCEPTED)
def start_analysis(body: AnalyzeRequest, context: ContextDependency) -> Row:
    """Analyse a recording without a model. The result is that of `analyze`, with its `spectrum` and `envelope`."""
    if body.end is not None and body.end <= body.start:
        raise InputError(f"The end must be after the start, got {body.start:g} s to {body.end:g} s.")
    recording = body.resolve_recording(context.workspace)
    return context.start_job("analyze", body, partial(diagnosis.analyze_spectrum, body.model_dump()), [recording])


@router.post("/inspect", status_code=HTTPStatus.ACCEPTED)
def start_inspection(body: InspectRequest, context: ContextDependency) -> Row:
    """Let a detector pass or fail units. The result has `units`, each with its `verdict`: pass, fail or unknown."""
    from machinear.web.jobs.detection import inspect_units

    model = context.workspace.load_model(body.model)
    units = context.workspace.expand_recordings(body.data)
    return context.start_job("inspect", body, partial(inspect_units, model, units, body.threshold, body.channel), units)


@router.get("/{id}/table", response_class=Response)
def download_unit_table(id: str, jobs: JobsDependency) -> Response:
    """Return an inspection's units as CSV."""
    units = jobs.get_completed_job(id, "inspect").describe()["result"]["units"]
    with tempfile.TemporaryDirectory() as directory:
        # Paths are written relative to the table, so the download works from the served directory.
        rows = [unit | {"path": Path(directory, unit["path"])} for unit in units]
        file = Path(directory, "units.csv")
        write_table(({key: value for key, value in row.items() if key != "id"} for row in rows), file)
        headers = {"Content-Disposition": "attachment; filename=units.csv"}
        return Response(file.read_bytes(), headers=headers, media_type="text/csv")


@router.post("/adapt", status_code=HTTPStatus.ACCEPTED)
def start_adaptation(body: AdaptRequest, context: ContextDependency) -> Row:
    """Adapt a copy of a detector to more normal sound. Its `figures` say what it flags `before` and `after`."""
    from machinear.web.jobs.detection import adapt_detector

    context.workspace.load_model(body.model)
    normal = context.workspace.expand_recordings(body.data)
    faulty = context.workspace.expand_recordings(body.faulty)
    return context.start_job("adapt", body, partial(adapt_detector, body.model, normal, faulty, body.channel), [])


@router.post("/{id}/model")
def save_adapted_model(id: str, jobs: JobsDependency) -> Row:
    """Replace the detector with the one that an `adapt` job made. The `previous` one goes into the bin."""
    from machinear.web.jobs.detection import save_adapted_detector

    job = jobs.get_completed_job(id, "adapt")
    save_adapted_detector(job)
    jobs.store_job(job)
    return {key: job.result[key] for key in ("model", "previous")}


@router.post("/discover", status_code=HTTPStatus.ACCEPTED)
def start_discovery(body: DiscoverRequest, context: ContextDependency) -> Row:
    """Group the sounds in recordings. The result has `groups`, each with its most `typical` sounds."""
    recordings = context.workspace.expand_recordings(body.data)
    work = partial(clustering.find_clusters, recordings, body.clusters, body.channel)
    return context.start_job("discover", body, work, recordings)


@router.post("/{id}/labels")
def label_clusters(id: str, body: ClusterNamesRequest, context: ContextDependency) -> Row:
    """Turn a discovery's groups into labels, replacing those from any earlier discovery.

    Returns the numbers of labels `added` and `removed`, and of sounds `skipped` because a user gave them another label.
    """
    job = context.jobs.get_completed_job(id, "discover")
    outcome = clustering.label_clusters(job, body.names, body.overwrite, context.format_message)
    context.jobs.store_job(job)
    return outcome


@router.get("")
def list_jobs(jobs: JobsDependency) -> list[Row]:
    """List the stored jobs, newest first."""
    return jobs.list_statuses()


@router.get("/{id}")
def describe_job(id: str, jobs: JobsDependency) -> Row:
    """Return a job's `state` (waiting, running, done, failed or cancelled), its progress, and its `result` so far."""
    return jobs.get_job(id).describe()


@router.delete("/{id}", status_code=HTTPStatus.ACCEPTED)
def cancel_job(id: str, jobs: JobsDependency) -> Row:
    """Stop a job at its next step. A model is saved only at the end, so the previous one stays."""
    job = jobs.get_job(id)
    if job.is_unfinished:
        job.cancellation.set()
    return job.status.copy()


@router.delete("/{id}/result", status_code=HTTPStatus.NO_CONTENT)
def delete_job(id: str, jobs: JobsDependency) -> None:
    """Delete a job's status and result. The models and labels that it saved stay."""
    jobs.delete_job(id)
