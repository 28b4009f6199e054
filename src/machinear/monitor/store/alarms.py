"""Querying, acknowledging and shelving stored alarms."""

import json
import time
from typing import Literal

from machinear.core import InputError, Row
from machinear.monitor.store.audit import ANONYMOUS, Action, Attribution, AuditQueries, record_action
from machinear.monitor.store.reader import SensorQueries
from machinear.monitor.store.schema import DAY_S

MAX_SHELF_DAYS = 90  # A shelf must expire, so that a forgotten one cannot silence a fault indefinitely.

type AlarmState = Literal["active", "unacknowledged", "pending", "shelved", "cleared", "marked"]

_SHELVED_UNTIL_SQL = """(
    SELECT max(until) FROM shelves WHERE shelves.sensor = alarms.sensor AND shelves.rule = alarms.rule AND until > :now
    AND same_change(shelves.cause, shelves.change_hz, alarms.cause, alarms.change_hz)
)"""
_SELECT_ALARMS_SQL = f"""
    SELECT alarms.*, {_SHELVED_UNTIL_SQL} AS shelved_until, clips.start AS clip_start,
    max(0, coalesce(change_s, began - clips.start)) AS clip_change_s, taught
    FROM alarms LEFT JOIN clips ON clips.alarm = id LEFT JOIN evidence ON evidence.alarm = id
"""
# Each state is a subquery on an index, so its cost does not grow with the number of past alarms.
_IS_ACTIVE = "alarms.rowid IN (SELECT rowid FROM alarms WHERE cleared IS NULL)"
_IS_UNACKNOWLEDGED = "alarms.rowid IN (SELECT rowid FROM alarms WHERE superseded = 0 AND acknowledged IS NULL)"
_HAS_SHELF = "alarms.rowid IN (SELECT alarms.rowid FROM shelves JOIN alarms ON id = alarm WHERE until > :now)"
_STATE_CONDITIONS = {
    "active": _IS_ACTIVE,
    "unacknowledged": _IS_UNACKNOWLEDGED,
    "pending": f"({_IS_ACTIVE} OR {_IS_UNACKNOWLEDGED})",
    "shelved": f"({_IS_ACTIVE} OR {_IS_UNACKNOWLEDGED} OR {_HAS_SHELF}) AND {_SHELVED_UNTIL_SQL}",
    "cleared": "cleared IS NOT NULL",
    "marked": "verdict IS NOT NULL",
}
_INTERNAL_COLUMNS = ("spectra", "announced", "superseded", "taught")


class UnknownAlarmError(InputError):
    """The store has no alarm with the given id."""


class AlarmOperations(SensorQueries, AuditQueries):
    def alarms(
        self,
        sensor: str | None = None,
        *,
        pending: bool = False,
        state: AlarmState | None = None,
        kind: str | None = None,
        limit: int = 200,
        offset: int = 0,
    ) -> list[Row]:
        """Return alarms, the active first and then the newest.

        An alarm has `id`, `sensor`, `rule`, `kind`, `message` (what changed), `cause`, `change_hz`, `score`, `active`,
        `replay`, `verdict` (True, False or None), `adaptable` (a false mark would adapt its detector), `adapted` (one
        has), the times `began` and `raised`, and the optional times `cleared`, `acknowledged`, `shelved_until` and
        `clip_start`. The change starts `clip_change_s` into the clip.

        Args:
            sensor: Only this sensor's.
            pending: The same as ``state="pending"``.
            state: ``pending`` is active or unacknowledged. ``shelved`` is each alarm whose shelf has not expired, and
                each pending alarm that such a shelf silences.
            kind: ``detector``, ``classifier``, ``segmenter``, ``cycle``, ``regressor``, ``chatter``, ``wear``,
                ``unit``, ``stopped``, ``sensor``, ``context``, ``model``, ``store`` or ``output``.
            limit: The maximum number, or -1 for all.
            offset: The number to skip.
        """
        condition = _build_condition(sensor, kind, state, "pending" if pending else None)
        order = "ORDER BY cleared IS NULL DESC, raised DESC LIMIT :limit OFFSET :offset"
        sql = f"{_SELECT_ALARMS_SQL} WHERE {condition} {order}"
        records = self.query(sql, now=time.time(), sensor=sensor, kind=kind, limit=limit, offset=offset)
        return [_decode_alarm(record) for record in records]

    def count_alarms(self, sensor: str | None = None, kind: str | None = None) -> dict[str, int]:
        """Count `all` alarms and those in each state. `newest` is the `up_to` argument of `acknowledge_all`."""
        columns = [
            f"(SELECT count(*) FROM alarms WHERE {_build_condition(sensor, kind, state)}) AS '{state or 'all'}'"
            for state in (None, "active", "unacknowledged", "pending", "shelved")
        ]
        columns.append("(SELECT coalesce(max(rowid), 0) FROM alarms) AS newest")
        [counts] = self.query(f"SELECT {', '.join(columns)}", now=time.time(), sensor=sensor, kind=kind)
        return counts | {"cleared": counts["all"] - counts["active"]}

    def get_alarm(self, alarm_id: str) -> Row:
        """Return one alarm, with `spectra`: ``{hz, before_db, after_db}`` or None."""
        records = self.query(f"{_SELECT_ALARMS_SQL} WHERE id = :id", now=time.time(), id=alarm_id)
        if not records:
            raise UnknownAlarmError(f"{self.directory} has no alarm {alarm_id!r}.")
        return _decode_alarm(records[0]) | {"spectra": json.loads(records[0]["spectra"] or "null")}

    def get_clip(self, alarm_id: str) -> bytes | None:
        """Return the audio around an alarm as a FLAC file, or None if none is stored."""
        records = self.query("SELECT flac FROM clips WHERE alarm = ?", alarm_id)
        return records[0]["flac"] if records else None

    def acknowledge_alarm(self, alarm_id: str, attribution: Attribution = ANONYMOUS) -> Row:
        """Record that a user has seen an alarm, and return it. It stays active until its cause ends."""
        alarm = self.get_alarm(alarm_id)
        with self._begin_transaction() as connection:
            sql = "UPDATE alarms SET acknowledged = ? WHERE id = ? AND acknowledged IS NULL"
            if connection.execute(sql, (time.time(), alarm_id)).rowcount or attribution.note:
                record_action(connection, attribution, Action.ACKNOWLEDGE, alarm)
        return self.get_alarm(alarm_id)

    def acknowledge_all(
        self,
        sensor: str | None = None,
        kind: str | None = None,
        up_to: int | None = None,
        attribution: Attribution = ANONYMOUS,
    ) -> int:
        """Acknowledge alarms and return their number. With `up_to` from `count_alarms`, later alarms are excluded."""
        sql = f"""
            UPDATE alarms SET acknowledged = :now WHERE {_build_condition(sensor, kind, "unacknowledged")}
            AND rowid <= coalesce(:up_to, rowid) RETURNING id, sensor, rule
        """
        parameters = {"now": time.time(), "sensor": sensor, "kind": kind, "up_to": up_to}
        with self._begin_transaction() as connection:
            records = connection.execute(sql, parameters).fetchall()
            for record in records:
                record_action(connection, attribution, Action.ACKNOWLEDGE, dict(record))
        return len(records)

    def shelve_alarm(self, alarm_id: str, duration_s: float, attribution: Attribution = ANONYMOUS) -> Row:
        """Suppress notifications of an alarm's change for `duration_s`, and return the alarm. Zero unshelves it."""
        if not 0 <= duration_s <= MAX_SHELF_DAYS * DAY_S:
            raise InputError(f"An alarm can be shelved for up to {MAX_SHELF_DAYS} days, got {duration_s:g} s.")
        delete_sql = """
            DELETE FROM shelves WHERE until < :now
            OR sensor = :sensor AND rule = :rule AND same_change(cause, change_hz, :cause, :change_hz)
        """
        insert_sql = """
            INSERT INTO shelves (sensor, rule, cause, change_hz, alarm, until)
            VALUES (:sensor, :rule, :cause, :change_hz, :id, :now + :duration_s)
        """
        alarm = self.get_alarm(alarm_id)
        parameters = alarm | {"now": time.time(), "duration_s": duration_s}
        with self._begin_transaction() as connection:
            connection.execute(delete_sql, parameters)
            if duration_s:
                connection.execute(insert_sql, parameters)
                record_action(connection, attribution, Action.SHELVE, alarm, duration_s)
            else:
                record_action(connection, attribution, Action.UNSHELVE, alarm)
        return self.get_alarm(alarm_id)


def _build_condition(sensor: str | None, kind: str | None, *optional_states: str | None) -> str:
    """Return an SQL condition on alarms, with the named parameters `sensor`, `kind` and `now`."""
    states = [state for state in optional_states if state]
    conditions = []
    if sensor:
        conditions.append("+alarms.sensor = :sensor")  # The plus makes SQLite use the state's index, not the sensor's.
    if kind:
        conditions.append("kind = :kind")
    if not {"marked", "shelved"}.intersection(states):  # Marks and shelves of an earlier replay still take effect.
        conditions.append("NOT superseded")
    for state in states:
        if state not in _STATE_CONDITIONS:
            raise InputError(f"state must be one of {', '.join(_STATE_CONDITIONS)}, got {state!r}.")
        conditions.append(_STATE_CONDITIONS[state])
    return " AND ".join(conditions)


def _decode_alarm(record: Row) -> Row:
    return {key: value for key, value in record.items() if key not in _INTERNAL_COLUMNS} | {
        "active": record["cleared"] is None,
        "replay": bool(record["replay"]),
        "adaptable": record["taught"] is not None,
        "adapted": bool(record["taught"]),
        "verdict": None if record["verdict"] is None else bool(record["verdict"]),
    }
