"""The audit trail: who acknowledged, shelved or marked an alarm or set a threshold, when, and why."""

import math
import sqlite3
import time
from dataclasses import dataclass
from enum import StrEnum

from machinear.core import InputError, Row
from machinear.monitor.store.database import Database
from machinear.monitor.store.schema import HOUR_S

MAX_NOTE_LENGTH = 1000  # Characters: a paragraph, so that notes cannot fill the quota.


class Action(StrEnum):
    """The values of the column ``audit.action``."""

    ACKNOWLEDGE = "acknowledge"
    SHELVE = "shelve"
    UNSHELVE = "unshelve"
    MARK_TRUE = "mark true"
    MARK_FALSE = "mark false"
    UNMARK = "unmark"
    UNLEARN = "unlearn"
    SET_THRESHOLD = "set threshold"
    RESET_THRESHOLD = "reset threshold"


_DESCRIPTIONS = {
    Action.ACKNOWLEDGE: "acknowledged",
    Action.SHELVE: "shelved for {duration_h:.4g} h",
    Action.UNSHELVE: "unshelved",
    Action.MARK_TRUE: "marked true",
    Action.MARK_FALSE: "marked false",
    Action.UNMARK: "removed the mark",
    Action.UNLEARN: "reverted what its false mark had taught, by marking a similar alarm true",
    Action.SET_THRESHOLD: "changed the threshold of {rule} from {previous_value:g} to {value:g}",
    Action.RESET_THRESHOLD: "reset the threshold of {rule} from {previous_value:g} to {value:g}",
}


@dataclass(frozen=True, slots=True)
class Attribution:
    """What the audit trail records about an action, apart from the action itself.

    Attributes:
        user: The name of a token or of an operating system account, or None if unknown.
        origin: The interface: ``"web"``, ``"history"`` or ``"python"``.
        note: The user's reason, of up to `MAX_NOTE_LENGTH` characters.
    """

    user: str | None = None
    origin: str = "python"
    note: str = ""

    def __post_init__(self) -> None:
        if len(self.note) > MAX_NOTE_LENGTH:
            raise InputError(f"note must have at most {MAX_NOTE_LENGTH} characters, got {len(self.note)}.")


ANONYMOUS = Attribution()


def record_action(
    connection: sqlite3.Connection,
    attribution: Attribution,
    action: Action,
    subject: Row,
    value: float | None = None,
    previous_value: float | None = None,
) -> None:
    """Append an entry in the caller's transaction. `subject` has `sensor`, `rule` and, if it is an alarm, `id`."""
    sql = """
        INSERT INTO audit (time, user, origin, note, action, sensor, rule, alarm, value, previous_value)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
    """
    note = attribution.note.strip().encode(errors="replace").decode()
    author = (time.time(), attribution.user, attribution.origin, note)
    target = (subject["sensor"], subject["rule"], subject.get("id"))
    connection.execute(sql, (*author, action, *target, value, previous_value))


class AuditQueries(Database):
    def list_audit_entries(
        self,
        sensor: str | None = None,
        *,
        alarm_id: str | None = None,
        since: float = 0.0,
        until: float = math.inf,
        limit: int = 200,
        offset: int = 0,
    ) -> list[Row]:
        """Return audit entries, newest first. A `limit` of -1 returns all.

        An entry has `time`, the fields of `Attribution`, `action`, `description`, `sensor`, `rule`, `alarm` (an id or
        None), and `value` and `previous_value`: thresholds, a shelf's duration in seconds, or None.
        """
        conditions = ["time >= :since", "time < :until"]
        if sensor:
            conditions.append("sensor = :sensor")
        if alarm_id:
            conditions.append("alarm = :alarm_id")
        sql = f"""
            SELECT time, user, origin, action, sensor, rule, alarm, value, previous_value, note FROM audit
            WHERE {" AND ".join(conditions)} ORDER BY time DESC, id DESC LIMIT :limit OFFSET :offset
        """
        entries = self.query(
            sql, sensor=sensor, alarm_id=alarm_id, since=since, until=until, limit=limit, offset=offset
        )
        for entry in entries:
            duration_h = (entry["value"] or 0) / HOUR_S
            entry["description"] = _DESCRIPTIONS[entry["action"]].format(duration_h=duration_h, **entry)
        return entries


def describe_author(entry: Row) -> str:
    """Return who made an audit entry and through which interface, such as ``"anna (web)"``."""
    return f"{entry['user'] or 'unnamed user'} ({entry['origin']})"
