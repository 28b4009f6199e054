"""Queries on sensors: their status, rows, hourly totals, gaps and spectrograms."""

import json
import math
import time
from collections.abc import Iterator, Sequence

import numpy as np

from machinear.core import UNKNOWN, Cause, InputError, Row
from machinear.io.timestamps import format_iso_time
from machinear.monitor.store.database import Database, open_database
from machinear.monitor.store.schema import DAY_S, HOUR_S, WEAR_MODEL

HEARTBEAT_TIMEOUT_S = 5.0  # Five missed heartbeats.
MAX_PERIOD_S = 3660 * DAY_S  # Ten years: bounds the arrays and lists that have one element for each hour.
SPECTROGRAM_DB_PER_STEP = 0.5  # One byte then spans 127 dB.
_SPECTROGRAM_DURATION_S = 60  # What the Watch pages draw.
_MAX_SPECTROGRAM_BLOCK_S = 10  # A block that starts this long before a time may still have columns after it.
_EXPORT_PAGE_ROW_COUNT = 5000  # Keeps each read transaction short, so that the monitor can checkpoint its log.
_MIN_PEAK_SPAN_COUNT = 48  # A timeline reads hourly or daily peaks in place of rows once it has this many.
_TIME_EPSILON_S = 1e-3  # Shorter than any row.
_LATEST_ROWS_SQL = "SELECT * FROM rows WHERE sensor = ? AND model = ? AND time > ? ORDER BY time DESC LIMIT ?"

_IF_KNOWN = f"FILTER (WHERE label != '{UNKNOWN}')"
_IF_VALID_VALUE = f"FILTER (WHERE label != '{UNKNOWN}' OR note = '{Cause.OUT_OF_RANGE}')"
TOTALS_SQL = f"""
    coalesce(sum(count) {_IF_KNOWN}, 0) AS count, sum(count * (label = 'anomalous')) AS anomalous_count,
    sum(cycle_count) AS cycle_count, total(seconds) {_IF_KNOWN} / sum(count) {_IF_KNOWN} AS mean_s,
    min(shortest_s) {_IF_KNOWN} AS min_s, max(longest_s) {_IF_KNOWN} AS max_s,
    total(value_sum) {_IF_VALID_VALUE} / sum(value_count) {_IF_VALID_VALUE} AS mean_value,
    min(min_value) {_IF_VALID_VALUE} AS min_value, max(max_value) {_IF_VALID_VALUE} AS max_value
"""
"""Aggregates of the table ``hours``. The `count` and the durations exclude unknown rows, while `cycle_count` includes
cycles that were found but could not be scored. A regressor's values include those outside its learned range."""


class SensorQueries(Database):
    def list_sensors(self) -> list[Row]:
        """Return each sensor's status, in order of name.

        A status has `name`, `area`, `source`, `state`, `detail`, `heartbeat`, `heard` (when audio last arrived),
        `level_db` and `rate_hz`. `models` lists ``{name, kind, threshold}``, `latest` maps each model to its newest
        row, `context` has the live `rpm`, `state` and `running`, and `alarms` counts the active alarms.

        `state` is ``starting``, ``waiting`` (a directory that has had no recording), ``learning``, ``watching``,
        ``unsure`` (rows are unknown), ``off`` (the machine is not running), ``deaf`` (no usable audio), ``finished``
        (a replay), ``stopped``, or ``dead`` if the monitor's heartbeat has timed out.
        """
        sql = """
            SELECT sensors.*, value AS extra_fields,
            (SELECT count(*) FROM alarms WHERE sensor = name AND cleared IS NULL) AS alarms
            FROM sensors LEFT JOIN state ON state.sensor = name AND key = 'status' ORDER BY name
        """
        with open_database(self.directory) as connection:
            statuses = [dict(record) for record in connection.execute(sql)]
            overrides = {
                (record["sensor"], record["model"], record["detector"], record["configured"]): record["threshold"]
                for record in connection.execute("SELECT * FROM thresholds")
            }
            for status in statuses:
                status |= {"area": None, "context": {}, "moves_learning": 0}
                status |= json.loads(status.pop("extra_fields") or "{}")
                status |= {"models": json.loads(status["models"]), "latest": {}}
                for model in status["models"]:
                    key = (status["name"], model["name"], model.get("detector"), model.get("configured_threshold"))
                    model["threshold"] = overrides.get(key, model.get("configured_threshold", model.get("threshold")))
                    for record in connection.execute(_LATEST_ROWS_SQL, (status["name"], model["name"], 0, 1)):
                        status["latest"][model["name"]] = _decode_row(dict(record))
        for status in statuses:
            has_ended = status["state"] in ("finished", "stopped")
            if not has_ended and time.time() - status["heartbeat"] > HEARTBEAT_TIMEOUT_S:
                status["state"] = "dead"
                status["detail"] = f"the monitor has not responded since {format_iso_time(status['heartbeat'])}"
        return statuses

    def list_models(self, sensor: str) -> list[Row]:
        """Return the `models` of one sensor's status, or an empty list if there is no such sensor."""
        return next((status["models"] for status in self.list_sensors() if status["name"] == sensor), [])

    def list_rows(self, sensor: str, model: str | None = None, *, since: float = 0.0, limit: int = 600) -> list[Row]:
        """Return the newest `limit` rows after `since` of one model, or of each of the sensor's, oldest first.

        A row has `time`, `model`, `start`, `end`, `label`, `score` (None for a silent input), `threshold` (or None),
        the model's other columns, and `rpm`, `state` and `running` where they were known.
        """
        models = [model] if model else [entry["name"] for entry in self.list_models(sensor)]
        records = [record for name in models for record in self.query(_LATEST_ROWS_SQL, sensor, name, since, limit)]
        return sorted(map(_decode_row, records), key=lambda row: row["time"])

    def get_timeline(self, sensor: str, model: str, since: float, until: float, points: int = 500) -> list[Row]:
        """Return the highest-scoring row in each of up to `points` equal spans, with `from_time` and `to_time`.

        An ``unknown`` row is returned only for a span that has no other.
        """
        return self._downsample_rows(sensor, model, since, until, points, by_label=False)

    def list_hourly_totals(self, sensor: str, model: str, since: float, until: float) -> list[Row]:
        """Return the totals of a model's rows for each hour that overlaps a period, while the machine was running.

        An hour has its start `time` and the columns of `TOTALS_SQL`.
        """
        if until - since > MAX_PERIOD_S:
            raise InputError(f"until - since must be at most {MAX_PERIOD_S} s (ten years), got {until - since:.0f}.")
        # A list of hours makes SQLite seek each one, where a range would scan those of every sensor.
        sql = f"""
            SELECT hour * {HOUR_S} AS time, {TOTALS_SQL} FROM hours WHERE hour IN (SELECT value FROM json_each(?))
            AND sensor = ? AND model = ? AND note != 'off' GROUP BY hour ORDER BY hour
        """
        hours = list(range(int(since // HOUR_S), math.ceil(until / HOUR_S)))
        return self.query(sql, json.dumps(hours), sensor, model)

    def get_wear_trends(self, sensor: str, *, since: float = 0.0, points: int = 500) -> dict[str, list[Row]]:
        """Map each move to its highest-scoring row (`time`, `score`, `status`, `change`) in each of `points` spans."""
        sql = """
            SELECT coalesce((SELECT max(time) FROM rows WHERE sensor = ?1 AND model = ?2), max(time)) AS last_time,
            min(slot) * span_s AS first_day_time,
            (SELECT min(time) FROM rows WHERE sensor = ?1 AND model = ?2 AND time > ?3) AS first_row_time
            FROM peaks WHERE sensor = ?1 AND model = ?2 AND span_s = 86400
        """
        [bounds] = self.query(sql, sensor, WEAR_MODEL, since)
        if bounds["last_time"] is None:
            return {}
        start = max(since, bounds["first_day_time"])
        if bounds["first_row_time"] and bounds["first_row_time"] - start < DAY_S:
            start = bounds["first_row_time"]
        end = bounds["last_time"] + _TIME_EPSILON_S
        trends: dict[str, list[Row]] = {}
        for row in self._downsample_rows(sensor, WEAR_MODEL, start, end, points, by_label=True):
            trends.setdefault(row["label"], []).append(row)
        return trends

    def get_latest_wear(self, sensor: str) -> dict[str, Row]:
        """Map each move to its newest row, whose `status` is ``learning`` until the move's baseline is complete."""
        sql = """
            SELECT rows.* FROM (SELECT DISTINCT label AS move FROM peaks WHERE sensor = ?1 AND model = 'wear'
            AND span_s = 86400) JOIN rows ON id = (
                SELECT id FROM rows WHERE sensor = ?1 AND model = 'wear' AND label = move ORDER BY time DESC LIMIT 1
            ) ORDER BY label
        """
        return {record["label"]: _decode_row(record) for record in self.query(sql, sensor)}

    def list_gaps(self, sensor: str | None = None, *, since: float = 0.0, limit: int = 1000) -> list[Row]:
        """Return the newest intervals without analysis, oldest first: `sensor`, `start`, `end` (or None), `reason`."""
        sql = f"""
            SELECT sensor, start, "end", reason FROM gaps WHERE {"sensor = :sensor" if sensor else "true"}
            AND ("end" > :since OR "end" IS NULL) ORDER BY start DESC LIMIT :limit
        """
        return self.query(sql, sensor=sensor, since=since, limit=limit)[::-1]

    def get_spectrogram(self, sensor: str, *, since: float = 0.0) -> Row:
        """Return the columns of the last minute that start after `since`.

        `times` has each column's start, `step_s` apart where the audio is continuous. `levels_db` is an array of
        shape ``(column_count, band_count)``, with bands evenly spaced from 0 to `top_hz`.
        """
        sql = "SELECT * FROM spectrogram WHERE sensor = ? AND time > ? ORDER BY time"
        records = self.query(sql, sensor, since - _MAX_SPECTROGRAM_BLOCK_S)
        if not records:
            return {"times": [], "step_s": 0.1, "top_hz": 0.0, "levels_db": np.empty((0, 0), np.float32)}
        newest = records[-1]
        blocks = []
        block_times = []
        for record in records:
            if record["top_hz"] == newest["top_hz"] and record["bands"] == newest["bands"]:
                blocks.append(np.frombuffer(record["levels"], np.uint8).reshape(-1, record["bands"]))
                block_times.append(record["time"] + record["step_s"] * np.arange(len(blocks[-1])))
        times = np.concatenate(block_times)
        mask = times > max(since, times[-1] - _SPECTROGRAM_DURATION_S)
        return {
            "times": times[mask].tolist(),
            "levels_db": np.concatenate(blocks)[mask] * np.float32(-SPECTROGRAM_DB_PER_STEP),
            "step_s": newest["step_s"],
            "top_hz": newest["top_hz"],
        }

    def iter_rows(
        self, sensors: Sequence[str] = (), model: str | None = None, since: float = 0.0, until: float = math.inf
    ) -> Iterator[Row]:
        """Yield rows in the order written, with `sensor` and `model`, and with `time` in ISO 8601."""
        sql = f"""
            SELECT * FROM rows NOT INDEXED WHERE id > ? AND model = coalesce(?, model) AND time >= ? AND time < ?
            AND (? OR sensor IN (SELECT value FROM json_each(?))) ORDER BY id LIMIT {_EXPORT_PAGE_ROW_COUNT}
        """
        [start] = self.query("SELECT min(first_row) - 1 AS id FROM hours WHERE hour >= ?", since // HOUR_S)
        records = [start]
        while records:
            records = self.query(sql, records[-1]["id"], model, since, until, not sensors, json.dumps(list(sensors)))
            for record in records:
                yield _decode_row(record) | {"time": format_iso_time(record["time"])}

    def _downsample_rows(
        self, sensor: str, model: str, since: float, until: float, points: int, *, by_label: bool
    ) -> list[Row]:
        span_s = next((span_s for span_s in (DAY_S, HOUR_S) if until - since > _MIN_PEAK_SPAN_COUNT * span_s), 0)
        step_s = max(span_s, (until - since) / points, _TIME_EPSILON_S)
        source = "rows WHERE"
        origin = since
        if span_s:
            source = f"peaks WHERE span_s = {span_s} AND slot BETWEEN ?3 / span_s - 1 AND ?4 / span_s AND"
            origin = since // span_s * span_s
            step_s = math.ceil(step_s / span_s) * span_s
        sql = f"""
            SELECT *, max(iif(label = '{UNKNOWN}', -1, score)), CAST((time - ?5) / ?6 AS INTEGER) AS step
            FROM {source} sensor = ?1 AND model = ?2 AND time >= ?3 AND time < ?4
            GROUP BY {"label, step" if by_label else "step"} ORDER BY time
        """
        return [
            _decode_row(record)
            | {"from_time": origin + record["step"] * step_s, "to_time": origin + (record["step"] + 1) * step_s}
            for record in self.query(sql, sensor, model, since, until, origin, step_s)
        ]


def _decode_row(record: Row) -> Row:
    """Convert a record of the table `rows` or `peaks` to a row with its columns in the order of `predict`."""
    row = {key: record[key] for key in ("path", "start", "end", "label", "score")} | json.loads(record["more"])
    row |= {key: record[key] for key in ("rpm", "state") if record[key] is not None}
    if record["running"] is not None:
        row["running"] = bool(record["running"])
    return row | {key: record[key] for key in ("threshold", "time", "sensor", "model")}
