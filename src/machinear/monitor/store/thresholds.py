"""Simulating another threshold on a detector's stored rows, and overriding the configured one."""

import math
from collections.abc import Iterator
from dataclasses import replace

from machinear.alarms.records import FAULT, Alarm, Policy
from machinear.alarms.rules import AlarmRules, compute_min_relevant_score
from machinear.core import UNKNOWN, InputError, Row
from machinear.monitor.store.alarms import AlarmOperations
from machinear.monitor.store.audit import ANONYMOUS, Action, Attribution, record_action
from machinear.monitor.store.schema import DAY_S, UNIT_MODEL

_TIME_EPSILON_S = 1e-3  # Shorter than any row.

_MEAN_SCORE_SQL = (
    "SELECT avg(score) AS mean_score FROM rows WHERE sensor = ? AND model = ? AND time > ? AND label = 'normal'"
)

# Selects the rows that score above ?4, and those near a cluster of them. The others are skipped as healthy time,
# which is the difference in `total_s` between selected rows.
_RELEVANT_ROWS_SQL = """
    WITH scored AS (
        SELECT id, time, ("end" - start) * (label != 'unknown' AND running IS NOT 0) AS scored_s,
        label != 'unknown' AND score > ?4 AS is_high FROM rows WHERE sensor = ?1 AND model = ?2 AND time > ?3
    ), counted AS (
        SELECT id, is_high, scored_s, total(scored_s) OVER (ORDER BY time) AS total_s,
        total(is_high) OVER (ORDER BY time ROWS BETWEEN 10 PRECEDING AND 60 FOLLOWING) AS nearby_count FROM scored
    )
    SELECT time, start, "end", label, score, running, scored_s, total_s, json_extract(more, '$.cause') AS cause,
    json_extract(more, '$.change_hz') AS change_hz, json_extract(more, '$.gain_db') AS gain_db
    FROM counted JOIN rows USING (id)
    WHERE is_high OR nearby_count > 3 OR time = (SELECT max(time) FROM scored) ORDER BY time
"""


class ThresholdOperations(AlarmOperations):
    def simulate_threshold(self, sensor: str, model: str, threshold: float | None = None, days: float = 7) -> Row:
        """Replay the last `days` of a detector's stored rows at `threshold`, by default its current one.

        Returns:
            `alarms` (each with `began`, `raised`, `cleared` and `score`); `now`, their number at the current
            threshold; `marked_true`, the number of alarms in that time that are marked true; `marked_true_kept`, how
            many of those would still be raised; and `heard_s`, the duration of the rows.
        """
        entry = self._get_detector_entry(sensor, model)
        threshold = entry["threshold"] if threshold is None else _validate_threshold(threshold)
        since = max((row["time"] for row in self.list_rows(sensor, model, limit=1)), default=0) - days * DAY_S
        if any(other["kind"] == UNIT_MODEL for other in self.list_models(sensor)):
            return self._simulate_unit_threshold(sensor, since, threshold, entry["threshold"])
        policy = Policy(**entry.get("policy", {}) | {"threshold": entry["threshold"]})
        [statistics] = self.query(_MEAN_SCORE_SQL, sensor, model, since)
        mean_score = statistics["mean_score"] or 0.0
        min_score = compute_min_relevant_score(min(threshold, entry["threshold"]), policy.hysteresis, mean_score)
        rows = self.query(_RELEVANT_ROWS_SQL, sensor, model, since, min_score)
        skipped_score = min(mean_score, min_score / 2)  # Skipped time must not count as evidence.
        alarms = [
            {
                "began": alarm.began,
                "raised": alarm.raised,
                "cleared": alarm.cleared,
                "score": alarm.representative.score,
            }
            for alarm in list(_replay_faults(rows, replace(policy, threshold=threshold), skipped_score))
        ]
        faults = [fault for fault in self._list_true_alarms(sensor, "detector", since) if fault["rule"] == model]
        return {
            "alarms": alarms,
            "now": len(list(_replay_faults(rows, policy, skipped_score))),
            "marked_true": len(faults),
            "marked_true_kept": sum(any(_is_overlapping(fault, alarm) for alarm in alarms) for fault in faults),
            "heard_s": rows[-1]["total_s"] if rows else 0.0,
        }

    def set_threshold(
        self, sensor: str, model: str, threshold: float | None, attribution: Attribution = ANONYMOUS
    ) -> Row:
        """Override a detector's threshold, or with None remove the override. Return the detector's entry in `models`.

        A running monitor applies it at once. It lasts until the detector or the configured threshold changes.
        """
        entry = self._get_detector_entry(sensor, model)
        if "detector" not in entry:
            raise InputError(f"Restart the monitor of {sensor} before setting a threshold: an older release last ran.")
        key = (sensor, model, entry["detector"])
        subject = {"sensor": sensor, "rule": model}
        configured = entry["configured_threshold"]
        with self._begin_transaction() as connection:
            if threshold is None:
                connection.execute("DELETE FROM thresholds WHERE sensor = ? AND model = ? AND detector = ?", key)
                record_action(connection, attribution, Action.RESET_THRESHOLD, subject, configured, entry["threshold"])
            else:
                _validate_threshold(threshold)
                connection.execute("REPLACE INTO thresholds VALUES (?, ?, ?, ?, ?)", (*key, configured, threshold))
                record_action(connection, attribution, Action.SET_THRESHOLD, subject, threshold, entry["threshold"])
        return self._get_detector_entry(sensor, model)

    def _simulate_unit_threshold(self, sensor: str, since: float, threshold: float, current_threshold: float) -> Row:
        """Return what `simulate_threshold` does, where each unit that fails is one alarm."""
        units = [row for row in self.list_rows(sensor, UNIT_MODEL, since=since, limit=-1) if row["label"] != UNKNOWN]
        alarms = []
        for unit in units:
            if unit["score"] > threshold:
                end_time = unit["time"] + unit["end"]
                alarms.append({"began": unit["time"], "raised": end_time, "cleared": end_time, "score": unit["score"]})
        faults = self._list_true_alarms(sensor, UNIT_MODEL, since)
        return {
            "alarms": alarms,
            "now": sum(unit["score"] > current_threshold for unit in units),
            "marked_true": len(faults),
            "marked_true_kept": sum((fault["score"] or math.inf) > threshold for fault in faults),
            "heard_s": sum(unit["end"] for unit in units),
        }

    def _list_true_alarms(self, sensor: str, kind: str, since: float) -> list[Row]:
        marked_alarms = self.alarms(sensor, state="marked", kind=kind, limit=-1)
        return [alarm for alarm in marked_alarms if alarm["verdict"] and alarm["began"] > since]

    def _get_detector_entry(self, sensor: str, model: str) -> Row:
        for entry in self.list_models(sensor):
            if entry["name"] == model and entry["kind"] == "detector":
                return entry
        raise InputError(f"{self.directory} has no sensor {sensor!r} with a detector {model!r}.")


def _validate_threshold(threshold: float) -> float:
    if not 0 < threshold < math.inf:
        raise InputError(f"threshold must be finite and above 0, got {threshold}. A detector is trained for 1.")
    return threshold


def _is_overlapping(first: Row, second: Row) -> bool:
    return max(first["began"], second["began"]) <= min(first["cleared"] or math.inf, second["cleared"] or math.inf)


def _replay_faults(rows: list[Row], policy: Policy, skipped_score: float) -> Iterator[Alarm]:
    """Yield each fault alarm as the rows of `_RELEVANT_ROWS_SQL` raise it. Its `cleared` is set later."""
    rules = AlarmRules(policy)
    previous_total_s = 0.0
    previous_end_time = 0.0
    for row in rows:
        skipped_s = row["total_s"] - previous_total_s - row["scored_s"]
        if skipped_s > _TIME_EPSILON_S:
            healthy_row = {"start": 0.0, "end": skipped_s, "label": "normal", "score": skipped_score}
            rules.process_row(healthy_row, previous_end_time)
        for alarm in rules.process_row(row | {"running": False if row["running"] == 0 else None}, row["time"]):
            if alarm.kind == FAULT and alarm.cleared is None:
                yield alarm
        previous_total_s = row["total_s"]
        previous_end_time = row["time"] + row["end"] - row["start"]
