"""A monitor's sensors: their states, scores, totals, wear and thresholds."""

import base64
import time
from collections import Counter
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse

from machinear.core import Row, classify_label
from machinear.monitor.store import WEAR_MODEL
from machinear.web.auth.guard import REPORT_POLICY
from machinear.web.jobs.evaluations import plot_lock
from machinear.web.routes import Limit, Seconds, StoreDependency
from machinear.web.routes.alarms import ActionRequest
from machinear.web.workspace.audio import DB_PER_STEP

router = APIRouter(tags=["Watch"])

_MAX_SIMULATED_DAYS = 31  # Bounds the rows that one request replays.


class ThresholdRequest(ActionRequest):
    model: str
    threshold: float | None = None


@router.get("/overview")
def get_overview(store: StoreDependency, sensor: str | None = None) -> Row:
    """Return the server's time `now`, the `sensors` with their `moves` counted by status, and the alarms' `counts`.

    For one `sensor`, `wear` has each move's newest row.
    """
    statuses = [status for status in store.list_sensors() if sensor in (None, status["name"])]
    wear = {}
    for status in statuses:
        wear = store.get_latest_wear(status["name"]) if WEAR_MODEL in status["latest"] else {}
        status["moves"] = Counter(row["status"] for row in wear.values())
    return {
        "now": time.time(),
        "sensors": statuses,
        "counts": store.count_alarms(sensor),
        "wear": wear if sensor else {},
    }


@router.get("/report", response_class=HTMLResponse)
def get_weekly_report(
    store: StoreDependency, sensor: str | None = None, since: Seconds = 0, until: Seconds = 0
) -> HTMLResponse:
    """Return the report of every machine, or of one, as a self-contained page. Default: the last 7 days."""
    from machinear.monitor.weekly import build_report

    with plot_lock:
        page = build_report(store, since, until, [sensor] if sensor else []).render_html()
    return HTMLResponse(page, headers={"Content-Security-Policy": REPORT_POLICY})


@router.get("/sensors")
def list_sensors(store: StoreDependency) -> list[Row]:
    """List each sensor with its `area`, `state`, `level_db`, `models` and number of active `alarms`."""
    return store.list_sensors()


@router.get("/sensors/{name}/rows")
def list_rows(
    name: str, store: StoreDependency, model: str | None = None, since: Seconds = 0, limit: Limit = 600
) -> list[Row]:
    """Return each model's newest rows after `since`, with `score` and `threshold`. Times are Unix times."""
    rows = store.list_rows(name, model, since=since, limit=limit)
    healthy_labels = {label for label in {row["label"] for row in rows} if classify_label(label) == "healthy"}
    return [row | {"healthy": row["label"] in healthy_labels} for row in rows]


@router.get("/sensors/{name}/spectrogram")
def get_spectrogram(name: str, store: StoreDependency, since: Seconds = 0) -> Row:
    """Return the last minute's columns after `since`. `levels` is Base64 of `bands` bytes a column, as in a tile."""
    spectrogram = store.get_spectrogram(name, since=since)
    steps = np.rint(spectrogram.pop("levels_db") / -DB_PER_STEP).astype(np.uint8)
    levels = base64.b64encode(steps.tobytes())
    return spectrogram | {"bands": steps.shape[1], "db_per_step": DB_PER_STEP, "levels": levels}


@router.get("/sensors/{name}/wear")
def get_wear_trends(name: str, store: StoreDependency, since: Seconds = 0, points: Limit = 120) -> dict[str, list[Row]]:
    """Return each move's wear over time, as its highest-scoring row in each of `points` spans."""
    return store.get_wear_trends(name, since=since, points=points)


@router.get("/sensors/{name}/gaps")
def list_gaps(name: str, store: StoreDependency, since: Seconds = 0, limit: Limit = 100) -> list[Row]:
    """List the intervals in which the sensor had no usable audio, with their reasons."""
    return store.list_gaps(name, since=since, limit=limit)


@router.get("/sensors/{name}/timeline")
def get_timeline(
    name: str, store: StoreDependency, model: str, since: Seconds, until: Seconds, points: Limit = 500
) -> list[Row]:
    """Return a model's highest-scoring row in each of `points` equal spans, with `from_time` and `to_time`."""
    return store.get_timeline(name, model, since, until, points)


@router.get("/sensors/{name}/totals")
def list_hourly_totals(name: str, store: StoreDependency, model: str, since: Seconds, until: Seconds) -> list[Row]:
    """Return for each hour the count and durations of a model's rows, such as cycles, and a regressor's values."""
    return store.list_hourly_totals(name, model, since, until)


@router.get("/sensors/{name}/what-if")
def simulate_threshold(
    name: str,
    store: StoreDependency,
    model: str,
    threshold: float | None = None,
    days: Annotated[float, Query(gt=0, le=_MAX_SIMULATED_DAYS)] = 7,
) -> Row:
    """Return the `alarms` that a detector would have raised at `threshold`, and how many it raises `now`."""
    return store.simulate_threshold(name, model, threshold, days)


@router.put("/sensors/{name}/threshold")
def set_threshold(name: str, store: StoreDependency, request: Request, body: ThresholdRequest) -> Row:
    """Override a detector's threshold, which a running monitor applies at once. Null restores the configured one."""
    return store.set_threshold(name, body.model, body.threshold, body.build_attribution(request))
