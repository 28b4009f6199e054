"""The figures of a period. They come from the store's hourly totals, so their cost is independent of its history."""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from machinear.core import UNKNOWN, Array, InputError, Row
from machinear.io.timestamps import format_iso_time
from machinear.monitor.store import MONITOR_DOWN_REASON, WEAR_MODEL, Store
from machinear.monitor.store.audit import Action
from machinear.monitor.store.reader import MAX_PERIOD_S, TOTALS_SQL
from machinear.monitor.store.schema import DAY_S, HOUR_S

_SERVICE_KINDS = ("store", "output")
MONITORING_KINDS = ("sensor", "context", "model", *_SERVICE_KINDS)
"""The kinds of alarm that concern the monitoring, not a machine."""
SCORED_KINDS = ("detector", "cycle")
"""The kinds of model whose score is compared with a threshold."""

_EVENT_KINDS = ("segmenter", "cycle")  # Their rows are events, which need not cover the running time.
_WEEK_S = 7 * DAY_S
_TREND_PART_COUNT = 5  # A trend compares the first fifth of the hours with the last, to average out shifts.
_MIN_EVENT_COUNT = 30  # In each period, for a stable mean duration.
_SCORED_WEAR_STATUSES = ("alarm", "watch", "ok")

_IS_STOPPED = "note = 'stopped' OR lower(label) IN ('off', 'stopped')"
_IS_SCORED = f"label != '{UNKNOWN}' AND NOT ({_IS_STOPPED})"
_RUNNING_HOURS = (
    "hours WHERE hour >= ? AND hour < ? AND note != 'off'"  # Audio of a machine that is off is not its own.
)
# Each record packs its hours into one string, because building a Python record costs more than the query.
_MODEL_HOURS_SQL = f"""
    SELECT sensor, replay, model,
    group_concat(printf('%d %f %f %f %d %f %f', hour, seconds, stopped_s, unknown_s, count, raw, scaled), ' ') AS hours
    FROM (
        SELECT hour, sensor, model, replay, total(seconds) AS seconds,
        total(seconds) FILTER (WHERE {_IS_STOPPED}) AS stopped_s,
        total(seconds) FILTER (WHERE label = '{UNKNOWN}' AND NOT ({_IS_STOPPED})) AS unknown_s,
        total(count) FILTER (WHERE {_IS_SCORED}) AS count,
        total(raw_scores) FILTER (WHERE {_IS_SCORED}) AS raw,
        total(scores) FILTER (WHERE {_IS_SCORED}) AS scaled
        FROM {_RUNNING_HOURS} AND model != '{WEAR_MODEL}' GROUP BY hour, sensor, model, replay
    ) GROUP BY sensor, replay, model
"""
_WEAR_HOURS_SQL = f"""
    SELECT sensor, replay, label, note, group_concat(printf('%d %d %f', hour, count, scores), ' ') AS hours
    FROM {_RUNNING_HOURS} AND model = '{WEAR_MODEL}' GROUP BY sensor, replay, label, note
"""
# A segmenter has one record for each label; the other models have one each.
_MODEL_TOTALS_SQL = f"""
    SELECT model, iif(model IN (SELECT value FROM json_each(?5)), label, model) AS name, {TOTALS_SQL}
    FROM hours WHERE hour IN (SELECT value FROM json_each(?1)) AND sensor = ?2 AND replay = ?3
    AND model IN (SELECT value FROM json_each(?4)) AND note != 'off' GROUP BY model, name
"""
_CYCLE_CAUSES_SQL = """
    SELECT note, sum(count) AS count FROM hours WHERE hour IN (SELECT value FROM json_each(?)) AND sensor = ?
    AND replay = ? AND model = ? AND label = 'anomalous' AND note != 'off' GROUP BY note
"""
_ALARMS_SQL = """
    SELECT id, sensor, rule, kind, message, score, began, raised, cleared, acknowledged, verdict, replay,
    cleared IS NULL OR cleared > ?2 AS active, taught IS NOT NULL AS adaptable, taught AS adapted
    FROM alarms LEFT JOIN evidence ON alarm = id WHERE alarms.rowid IN (
        SELECT rowid FROM alarms WHERE cleared IS NULL UNION ALL SELECT rowid FROM alarms WHERE cleared >= ?1
    ) AND raised < ?2 AND NOT +superseded ORDER BY raised
"""
# An open gap lasts until the last heartbeat. The time after it is the monitor's downtime, whatever the gap's reason.
_GAPS_SQL = """
    SELECT sensor, replay, reason, total(max(0, min(coalesce("end", heartbeat, ?2), ?2) - max(start, ?1))) AS seconds
    FROM gaps LEFT JOIN sensors ON name = sensor
    WHERE gaps.rowid IN (SELECT rowid FROM gaps WHERE "end" IS NULL UNION ALL SELECT rowid FROM gaps WHERE "end" > ?1)
    AND start < ?2 GROUP BY sensor, replay, reason
"""

type _SourceKey = tuple[str, bool]  # A sensor's name, and whether the data is from a replay.


@dataclass(frozen=True, slots=True)
class Period:
    """From the start of an hour to the end of one, or to now if it `is_current`, as Unix times."""

    start: float
    end: float
    is_current: bool

    @classmethod
    def from_times(cls, since: float | None, until: float | None) -> Self:
        """Return the whole hours that contain an interval. Without `since`, that is the week before `until`."""
        now = time.time()
        end = min(now, until or now)
        start = since or end - _WEEK_S
        if not 0 < end - start <= MAX_PERIOD_S:
            raise InputError(
                f"A report covers a past period of up to ten years, got since = {format_iso_time(round(start))} and "
                f"until = {format_iso_time(round(end))}."
            )
        end = min(now, math.ceil(end / HOUR_S) * HOUR_S)
        return cls(start // HOUR_S * HOUR_S, end, end == now)

    @property
    def hours(self) -> range:
        """Its hours, counted from 1970."""
        return range(int(self.start // HOUR_S), math.ceil(self.end / HOUR_S))

    def compute_durations_s(self, since: float = 0.0) -> Array:
        """Return the seconds of each hour that lie in the period and after `since`, shape ``(hour_count,)``."""
        return np.diff(np.maximum(since, np.append(np.array(self.hours) * HOUR_S, self.end)))


@dataclass(eq=False)
class HourlySeries:
    """A mean for each hour, held as `counts` and `sums` of shape ``(hour_count,)`` so that hours can be pooled."""

    counts: Array
    sums: Array

    def compute_means(self, hours_per_bin: int = 1) -> Array:
        """Return the mean in each bin of consecutive hours, or NaN where the bin is empty."""
        starts = np.arange(0, len(self.counts), hours_per_bin)
        counts = np.add.reduceat(self.counts, starts)
        return np.divide(np.add.reduceat(self.sums, starts), counts, out=np.full(len(starts), np.nan), where=counts > 0)

    def compute_trend(self) -> tuple[float, float]:
        """Return the means over the first and the last fifth of the hours that have data."""
        indices = np.flatnonzero(self.counts)
        size = max(1, len(indices) // _TREND_PART_COUNT)
        first, last = (
            float(self.sums[part].sum() / self.counts[part].sum()) for part in (indices[:size], indices[-size:])
        )
        return first, last


@dataclass(eq=False)
class ScoreSeries(HourlySeries):
    """A model's unscaled score. `scaled_sums` are the sums of score / threshold, which give each hour's threshold."""

    scaled_sums: Array

    @property
    def thresholds(self) -> HourlySeries:
        return HourlySeries(self.scaled_sums, self.sums)


@dataclass(eq=False)
class WearSeries(HourlySeries):
    """A move's damage index in dB, with its `status` in the last hour that has one, and what changed."""

    status: str
    change: str = ""


@dataclass(frozen=True, slots=True)
class EventTotals:
    """The count and durations of one segmenter label, or of a cycle model's cycles.

    Attributes:
        causes: For a cycle model, its anomalous cycles counted by cause. None for a segmenter.
        duration_change: The relative change of `mean_s` since the preceding period of equal length, or None if either
            period has too few events.
    """

    name: str
    count: int
    mean_s: float
    min_s: float
    max_s: float
    causes: Counter[str] | None
    duration_change: float | None


@dataclass(frozen=True, slots=True)
class ValueTotals:
    """A regressor's estimates. `entry` is its element of a status's `models`."""

    entry: Row
    mean: float
    minimum: float
    maximum: float


@dataclass(eq=False)
class MachineSummary:
    """One sensor's period. The arrays hold seconds for each hour, shape ``(hour_count,)``.

    Attributes:
        status: As `Store.list_sensors` returns it, or None if the settings no longer have this sensor.
        installed: When monitoring began. Earlier time is in none of the arrays.
        missing_s: Time without usable audio.
        unknown_s: The part of `running_s` for which no model had an answer.
        gaps_s: The duration of gaps, by reason.
        overrides: The entries of `models` whose threshold differs from the configured one.
        threshold_changes: Audit entries, newest first.
    """

    name: str
    status: Row | None
    replay: bool
    installed: float
    running_s: Array
    stopped_s: Array
    missing_s: Array
    unknown_s: Array
    scores: dict[str, ScoreSeries]
    wear: dict[str, WearSeries] = field(default_factory=dict)
    events: list[EventTotals] = field(default_factory=list)
    values: list[ValueTotals] = field(default_factory=list)
    alarms: list[Row] = field(default_factory=list)
    gaps_s: Counter[str] = field(default_factory=Counter)
    overrides: list[Row] = field(default_factory=list)
    threshold_changes: list[Row] = field(default_factory=list)

    @property
    def monitored_s(self) -> float:
        """The duration of the period after the sensor was installed."""
        return float(self.running_s.sum() + self.stopped_s.sum() + self.missing_s.sum())

    @property
    def has_audio(self) -> bool:
        return bool(self.running_s.any() or self.stopped_s.any())


@dataclass(frozen=True, slots=True, eq=False)
class PlantSummary:
    """`service_alarms` are those of the store and the outputs. Every alarm's `active` is as at the period's end."""

    period: Period
    machines: list[MachineSummary]
    service_alarms: list[Row]


def summarize_period(store: Store, period: Period, sensors: Sequence[str] = ()) -> PlantSummary:
    """Return the figures of `period` for the named `sensors`, by default for all."""
    statuses = {status["name"]: status for status in store.list_sensors()}
    hours = period.hours
    model_hours = _group_by_source(store.query(_MODEL_HOURS_SQL, hours.start, hours.stop))
    wear_hours = _group_by_source(store.query(_WEAR_HOURS_SQL, hours.start, hours.stop))
    gaps = _group_by_source(store.query(_GAPS_SQL, period.start, period.end))
    installations = _group_by_source(store.query("SELECT * FROM installations"))
    all_alarms = store.query(_ALARMS_SQL, period.start, period.end)
    alarms = _group_by_source([alarm for alarm in all_alarms if alarm["kind"] not in _SERVICE_KINDS])

    names = sorted({*statuses, *(name for name, _ in (*model_hours, *alarms))}, key=str.casefold)
    for name in sensors:
        if name not in names:
            raise InputError(f"{store.directory} has no sensor {name!r}. It has: {', '.join(names) or 'none'}.")
    machines = []
    for name in [name for name in names if name in sensors or not sensors]:
        status = statuses.get(name)
        entries = {entry["name"]: entry for entry in status["models"]} if status else {}
        has_live_data = (name, False) in model_hours or (name, False) in alarms
        is_replay = (not status or status["source"].startswith("file:")) and not has_live_data
        key = (name, is_replay)
        installed = min((record["time"] for record in installations.get(key, [])), default=0.0)
        machine = _summarize_hours(key, status, installed, model_hours.get(key, []), entries, period)
        machine.alarms = alarms.get(key, [])
        machine.wear = _summarize_wear(store, name, wear_hours.get(key, []), period)
        _add_totals(machine, store, entries, hours)
        machine.gaps_s = _summarize_gaps(gaps.get(key, []), status, period)
        _add_thresholds(machine, store, entries, period)
        machines.append(machine)
    service_alarms = [alarm for alarm in all_alarms if alarm["kind"] in _SERVICE_KINDS and not alarm["replay"]]
    return PlantSummary(period, machines, service_alarms)


def _group_by_source(records: list[Row]) -> dict[_SourceKey, list[Row]]:
    groups = defaultdict(list)
    for record in records:
        groups[record["sensor"], bool(record["replay"])].append(record)
    return dict(groups)


def _unpack_hours(record: Row, column_count: int, period: Period) -> Array:
    """Return a record's packed `hours` with shape ``(column_count, hour_count)``."""
    packed = np.array(record["hours"].split(), float).reshape(-1, column_count + 1)
    columns = np.zeros((column_count, len(period.hours)))
    columns[:, packed[:, 0].astype(int) - period.hours.start] = packed[:, 1:].T
    return columns


def _summarize_hours(
    key: _SourceKey, status: Row | None, installed: float, records: list[Row], entries: dict[str, Row], period: Period
) -> MachineSummary:
    """Divide each hour into running, stopped and missing time, and collect the scores."""
    durations_s = period.compute_durations_s()
    zeros = np.zeros_like(durations_s)
    models = {record["model"]: _unpack_hours(record, 6, period) for record in records}
    counted_s, off_s = models.pop("", [zeros, zeros])[:2]
    # Schema 1 did not count audio, so its hours have only the duration of their rows.
    row_s = np.max([zeros, *(columns[0] for columns in models.values())], axis=0)
    audio_s = np.where(counted_s > 0, counted_s - off_s, row_s)
    off_s = np.minimum(off_s, durations_s)
    audio_s = np.minimum(audio_s, durations_s - off_s)
    stopped_s = zeros
    unknown_by_model_s = []
    scores = {}
    for model, (total_s, model_stopped_s, model_unknown_s, counts, sums, scaled_sums) in models.items():
        kind = entries.get(model, {}).get("kind")
        overlap = np.maximum(1, np.divide(total_s, audio_s, out=np.full_like(zeros, np.inf), where=audio_s > 0))
        if kind != "segmenter":
            stopped_s = np.maximum(stopped_s, model_stopped_s / overlap)
        if kind not in _EVENT_KINDS:
            unknown_by_model_s.append(np.where(total_s > 0, model_unknown_s / overlap, np.inf))
        if kind in SCORED_KINDS and counts.any():
            scores[model] = ScoreSeries(counts, sums, scaled_sums)
    running_s = audio_s - stopped_s
    # Time is unknown unless some model had an answer. Without any row, the sensor was learning.
    unknown_s = zeros if models and not unknown_by_model_s else np.min([running_s, *unknown_by_model_s], axis=0)
    missing_s = np.maximum(0, period.compute_durations_s(installed) - audio_s - off_s)
    name, is_replay = key
    return MachineSummary(
        name, status, is_replay, installed, running_s, stopped_s + off_s, missing_s, unknown_s, scores
    )


def _summarize_wear(store: Store, sensor: str, records: list[Row], period: Period) -> dict[str, WearSeries]:
    """Return each move's series. Its status is the commonest in the last hour that has one."""
    moves: defaultdict[str, dict[str, Array]] = defaultdict(dict)
    for record in records:
        moves[record["label"]][record["note"]] = _unpack_hours(record, 2, period)
    zeros = np.zeros((2, len(period.hours)))
    wear = {}
    for move, columns in sorted(moves.items()):
        counts, sums = np.sum([columns.get(status, zeros) for status in _SCORED_WEAR_STATUSES], axis=0)
        status_counts = {name: columns[name][0] for name in (*_SCORED_WEAR_STATUSES, "learning") if name in columns}
        last_index = max((np.flatnonzero(hourly)[-1] for hourly in status_counts.values()), default=0)
        status = max(status_counts, key=lambda name: status_counts[name][last_index], default=UNKNOWN)
        wear[move] = WearSeries(counts, sums, status)
    if any(series.status in ("watch", "alarm") for series in wear.values()):
        for move, row in store.get_latest_wear(sensor).items():
            if move in wear and row["time"] < period.end:
                wear[move].change = row.get("change") or ""
    return wear


def _add_totals(machine: MachineSummary, store: Store, entries: dict[str, Row], hours: range) -> None:
    """Add each regressor's values, and the events of each cycle model and then of each segmenter label."""
    models = [name for name, entry in entries.items() if entry["kind"] in (*_EVENT_KINDS, "regressor")]
    if not models:
        return
    segmenters = [name for name in models if entries[name]["kind"] == "segmenter"]
    parameters = (machine.name, machine.replay, json.dumps(models), json.dumps(segmenters))
    hour_list = json.dumps(list(hours))
    previous_hour_list = json.dumps([hour - len(hours) for hour in hours])
    previous_records = store.query(_MODEL_TOTALS_SQL, previous_hour_list, *parameters)
    previous = {(record["model"], record["name"]): record for record in previous_records}
    for record in store.query(_MODEL_TOTALS_SQL, hour_list, *parameters):
        entry = entries[record["model"]]
        if entry["kind"] == "regressor":
            if record["mean_value"] is not None:
                machine.values.append(
                    ValueTotals(entry, record["mean_value"], record["min_value"], record["max_value"])
                )
        elif record["count"]:
            causes = None
            if entry["kind"] == "cycle":
                counts = store.query(_CYCLE_CAUSES_SQL, hour_list, machine.name, machine.replay, record["model"])
                causes = Counter({cause["note"]: cause["count"] for cause in counts})
            count = record["cycle_count"] or record["count"]
            change = _compute_duration_change(record, previous.get((record["model"], record["name"])))
            durations_s = (record["mean_s"], record["min_s"], record["max_s"])
            machine.events.append(EventTotals(record["name"], count, *durations_s, causes, change))
    machine.events.sort(key=lambda event: (event.causes is None, -event.count))


def _compute_duration_change(record: Row, previous: Row | None) -> float | None:
    if not previous or not previous["mean_s"] or min(record["count"], previous["count"]) < _MIN_EVENT_COUNT:
        return None
    return float(record["mean_s"] / previous["mean_s"] - 1)


def _summarize_gaps(records: list[Row], status: Row | None, period: Period) -> Counter[str]:
    gaps_s = Counter({record["reason"]: record["seconds"] for record in records})
    if status and status["state"] in ("dead", "stopped"):  # This gap is stored only when the monitor resumes.
        gaps_s[MONITOR_DOWN_REASON] += round(max(0, period.end - max(period.start, status["heartbeat"])))
    return +gaps_s


def _add_thresholds(machine: MachineSummary, store: Store, entries: dict[str, Row], period: Period) -> None:
    """Add the period's threshold changes, and the overrides that were in force at its end."""
    changes = [
        change
        for change in store.list_audit_entries(machine.name, since=period.start, limit=-1)
        if change["action"] in (Action.SET_THRESHOLD, Action.RESET_THRESHOLD)
    ]
    machine.threshold_changes = [change for change in changes if change["time"] < period.end]
    for model, entry in entries.items():
        later_changes = [change for change in changes if change["rule"] == model and change["time"] >= period.end]
        threshold = later_changes[-1]["previous_value"] if later_changes else entry["threshold"]
        if threshold != entry.get("configured_threshold", threshold):
            machine.overrides.append(entry | {"threshold": threshold})
