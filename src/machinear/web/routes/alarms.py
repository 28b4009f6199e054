"""A monitor's alarms, the actions on them, and the audit trail of those actions."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, Field

from machinear.core import Row
from machinear.monitor.store import Attribution, UnknownAlarmError
from machinear.monitor.store.alarms import AlarmState
from machinear.monitor.store.audit import MAX_NOTE_LENGTH
from machinear.monitor.store.marks import describe_clear_condition
from machinear.web.routes import Limit, Seconds, StoreDependency, WorkspaceDependency
from machinear.web.workspace.directory import NotFoundError

router = APIRouter(tags=["Alarms"])

_MAX_SQL_INTEGER = 1 << 62  # Within SQLite's signed 64 bits.
Offset = Annotated[int, Query(ge=0, le=_MAX_SQL_INTEGER)]


class ActionRequest(BaseModel):
    note: str = Field(default="", max_length=MAX_NOTE_LENGTH, description="The reason, for the audit trail.")

    def build_attribution(self, request: Request) -> Attribution:
        return Attribution(request.state.user, "web", self.note)


class BulkAcknowledgeRequest(ActionRequest):
    sensor: str | None = None
    kind: str | None = None
    up_to: int | None = Field(default=None, ge=0, le=_MAX_SQL_INTEGER, description="The counts' `newest`.")


class ShelveRequest(ActionRequest):
    duration_s: float


class MarkRequest(ActionRequest):
    real: bool | None


def _get_alarm(id: str, store: StoreDependency) -> Row:
    try:
        return store.get_alarm(id)
    except UnknownAlarmError:
        raise NotFoundError(f"There is no alarm {id!r}.") from None


AlarmDependency = Annotated[Row, Depends(_get_alarm)]


@router.get("/alarms")
def list_alarms(
    store: StoreDependency,
    sensor: str | None = None,
    kind: str | None = None,
    state: AlarmState | None = None,
    pending: bool = False,
    limit: Limit = 200,
    offset: Offset = 0,
) -> list[Row]:
    """List alarms, the active first and then the newest; with `pending`, only the active or unacknowledged."""
    return store.alarms(sensor, pending=pending, state=state, kind=kind, limit=limit, offset=offset)


@router.get("/alarms/counts")
def count_alarms(store: StoreDependency, sensor: str | None = None, kind: str | None = None) -> dict[str, int]:
    """Count `all` alarms and those in each state. `newest` is for acknowledging them all."""
    return store.count_alarms(sensor, kind)


@router.post("/alarms/acknowledge")
def acknowledge_all(store: StoreDependency, request: Request, body: BulkAcknowledgeRequest | None = None) -> Row:
    """Acknowledge every alarm, or those of one sensor or kind."""
    body = body or BulkAcknowledgeRequest()
    return {"acknowledged": store.acknowledge_all(body.sensor, body.kind, body.up_to, body.build_attribution(request))}


@router.get("/alarms/{id}")
def describe_alarm(alarm: AlarmDependency) -> Row:
    """Return one alarm with its `spectra`. `clear_condition` says how one ends that is marked false but active."""
    needs_advice = alarm["active"] and alarm["verdict"] is False and not alarm["adapted"]
    return alarm | {"clear_condition": describe_clear_condition(alarm) if needs_advice else None}


@router.get("/alarms/{id}/clip", response_class=Response)
def get_alarm_clip(alarm: AlarmDependency, store: StoreDependency) -> Response:
    """Return the audio around the alarm, as FLAC."""
    flac = store.get_clip(alarm["id"])
    if not flac:
        raise NotFoundError("No audio is stored for this alarm.")
    return Response(flac, media_type="audio/flac")


@router.post("/alarms/{id}/acknowledge")
def acknowledge_alarm(
    alarm: AlarmDependency, store: StoreDependency, request: Request, body: ActionRequest | None = None
) -> Row:
    """Record that a user has seen the alarm. It stays active until its cause ends."""
    return store.acknowledge_alarm(alarm["id"], (body or ActionRequest()).build_attribution(request))


@router.post("/alarms/{id}/shelve")
def shelve_alarm(alarm: AlarmDependency, store: StoreDependency, request: Request, body: ShelveRequest) -> Row:
    """Suppress notifications of the alarm's change for `duration_s`. Zero unshelves it."""
    return store.shelve_alarm(alarm["id"], body.duration_s, body.build_attribution(request))


@router.post("/alarms/{id}/mark")
def mark_alarm(
    alarm: AlarmDependency, store: StoreDependency, workspace: WorkspaceDependency, request: Request, body: MarkRequest
) -> Row:
    """Mark the alarm true or false; null removes the mark. Its clip is saved as a labelled `example`.

    A detector treats a false alarm's sound as normal from then on: see the `adaptation`'s `before` and `after`.
    """
    result = store.mark_alarm(alarm["id"], body.real, body.build_attribution(request))
    return result | {"example": result["example"] and workspace.get_relative_name(result["example"])}


@router.get("/audit")
def list_audit_entries(
    store: StoreDependency,
    sensor: str | None = None,
    alarm: str | None = None,
    since: Seconds = 0,
    limit: Limit = 200,
    offset: Offset = 0,
) -> list[Row]:
    """List who acknowledged, shelved or marked an alarm or set a threshold, newest first, with each `note`."""
    return store.list_audit_entries(sensor, alarm_id=alarm, since=since, limit=limit, offset=offset)
