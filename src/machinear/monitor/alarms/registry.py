"""The life cycle of alarms: raising, clearing, operator actions and reminders."""

import logging
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from machinear.alarms.records import is_same_change
from machinear.core import Row
from machinear.monitor.store.writer import StoreWriter

log = logging.getLogger(__name__)

_MAX_CLEARED_COUNT = 500  # Operator actions on this many cleared alarms still reach the outputs.


@dataclass(slots=True, eq=False)
class AlarmRecord:
    """An alarm as the store and the outputs know it. Field names are column names; times are Unix timestamps.

    Attributes:
        announced: Whether a notification has been sent.
        verdict: The operator's mark: true, false, or None.
    """

    sensor: str
    rule: str
    kind: str
    message: str
    began: float
    raised: float
    id: str = field(default_factory=lambda: secrets.token_hex(5))
    score: float | None = None
    cause: str = ""
    change_hz: float | None = None
    replay: bool = False
    cleared: float | None = None
    acknowledged: float | None = None
    verdict: bool | None = None
    announced: bool = False
    shelved_until: float | None = None


class AlarmRegistry:
    """The active alarms. They are held in memory, so that they reach the outputs even if the store fails.

    Args:
        writer: The store.
        publish: Called with ``(event, alarm, should_notify)`` for each change. It must not block.
        reminder_interval_s: How often an unacknowledged alarm is notified again.
    """

    def __init__(
        self, writer: StoreWriter, publish: Callable[[str, Row, bool], None], reminder_interval_s: float
    ) -> None:
        self.raised_count = 0
        self._writer = writer
        self._publish = publish
        self._reminder_interval_s = reminder_interval_s
        self._lock = threading.RLock()
        self._active: dict[str, AlarmRecord] = {}
        self._active_by_rule: dict[tuple[str, str], list[AlarmRecord]] = {}
        self._cleared: dict[str, AlarmRecord] = {}
        self._notification_times: dict[str, float] = {}
        self._shelves: list[Row] = []

    def resume(self, is_configured: Callable[[AlarmRecord], bool], replay_sensors: Collection[str]) -> None:
        """Restore the alarms that were active in the last run, and clear those whose rule is no longer configured."""
        self.poll_operator_actions()
        columns = ", ".join(column.name for column in fields(AlarmRecord) if column.name != "shelved_until")
        for record in self._writer.query(f"SELECT {columns} FROM alarms WHERE cleared IS NULL"):
            alarm = AlarmRecord(**record)
            alarm.replay = bool(alarm.replay)
            if alarm.replay:
                alarm.cleared = alarm.raised
                self._writer.set_alarm(asdict(alarm))
            elif alarm.sensor not in replay_sensors:
                self._activate(alarm)
                if not is_configured(alarm):
                    self.clear_alarm(alarm.id, time.time())

    def get_active(self, sensor: str, rule: str) -> list[AlarmRecord]:
        """Return the active alarms of one rule. The list is replaced on a change, so iterating needs no lock."""
        return self._active_by_rule.get((sensor, rule), [])

    def is_active(self, id: str) -> bool:
        return id in self._active

    def list_active(self) -> list[Row]:
        """Return a snapshot of all active alarms, as the outputs get them."""
        with self._lock:
            return [asdict(alarm) for alarm in self._active.values()]

    def raise_alarm(
        self, sensor: str, rule: str, kind: str, message: str, began: float, raised: float, **details: Any
    ) -> AlarmRecord:
        """Raise an alarm. `details` are further fields of `AlarmRecord`."""
        alarm = AlarmRecord(sensor, rule, kind, message.encode(errors="replace").decode(), began, raised, **details)
        with self._lock:
            self._activate(alarm)
            alarm.announced = alarm.shelved_until is None
            self.raised_count += 1
            self._emit("raised", alarm, alarm.announced)
        return alarm

    def raise_if_inactive(
        self, sensor: str, rule: str, kind: str, message: str, began: float, raised: float, **details: Any
    ) -> AlarmRecord | None:
        """Call `raise_alarm`, unless the rule already has an active alarm."""
        with self._lock:
            if self.get_active(sensor, rule):
                return None
            return self.raise_alarm(sensor, rule, kind, message, began, raised, **details)

    def clear_rule(self, sensor: str, rule: str, cleared: float) -> None:
        for alarm in self.get_active(sensor, rule):
            self.clear_alarm(alarm.id, cleared)

    def clear_alarm(self, id: str, cleared: float) -> None:
        """Clear an alarm at the time `cleared`, if it is active."""
        with self._lock:
            alarm = self._active.pop(id, None)
            if alarm is None:
                return
            key = (alarm.sensor, alarm.rule)
            self._active_by_rule[key] = [other for other in self._active_by_rule[key] if other is not alarm]
            del self._notification_times[id]
            alarm.cleared = max(cleared, alarm.raised)
            self._cleared[id] = alarm
            if len(self._cleared) > _MAX_CLEARED_COUNT:
                del self._cleared[next(iter(self._cleared))]
            self._emit("cleared", alarm, bool(alarm.announced) and not alarm.shelved_until)

    def poll_operator_actions(self) -> None:
        """Read acknowledgements, marks and shelves from the store."""
        with self._lock:
            alarms = self._active | self._cleared
        with suppress(sqlite3.Error):  # The `store` alarm reports a failing store.
            shelves = self._writer.query("SELECT * FROM shelves WHERE until > ?", time.time())
            query = f"SELECT id, acknowledged, verdict FROM alarms WHERE id IN ({', '.join('?' * len(alarms))})"
            records = self._writer.query(query, *alarms) if alarms else []
            with self._lock:
                self._shelves = shelves
                for record in records:
                    alarm = alarms[record["id"]]
                    if (alarm.acknowledged, alarm.verdict) != (record["acknowledged"], record["verdict"]):
                        alarm.acknowledged = record["acknowledged"]
                        alarm.verdict = record["verdict"]
                        self._emit("acknowledged", alarm, False)

    def send_reminders(self) -> None:
        """Publish changes of shelving, and repeat the notifications that nobody has acknowledged."""
        with self._lock:
            for alarm in self._active.values():
                shelved_until = self._find_shelf_end(alarm)
                should_notify = not alarm.acknowledged and not shelved_until
                is_due = time.monotonic() - self._notification_times[alarm.id] > self._reminder_interval_s
                if shelved_until != alarm.shelved_until or (should_notify and not alarm.announced):
                    event = "shelved" if shelved_until else "unshelved"
                elif should_notify and is_due:
                    event = "reminder"
                else:
                    continue
                alarm.shelved_until = shelved_until
                alarm.announced = alarm.announced or should_notify
                self._notification_times[alarm.id] = time.monotonic()
                self._emit(event, alarm, should_notify)

    def _activate(self, alarm: AlarmRecord) -> None:
        alarm.shelved_until = self._find_shelf_end(alarm)
        self._active[alarm.id] = alarm
        self._active_by_rule[alarm.sensor, alarm.rule] = [*self.get_active(alarm.sensor, alarm.rule), alarm]
        self._notification_times[alarm.id] = time.monotonic()

    def _find_shelf_end(self, alarm: AlarmRecord) -> float | None:
        end_times = (
            shelf["until"]
            for shelf in self._shelves
            if (shelf["sensor"], shelf["rule"]) == (alarm.sensor, alarm.rule)
            and shelf["until"] > time.time()
            and is_same_change(shelf["cause"], shelf["change_hz"], alarm.cause, alarm.change_hz)
        )
        return max(end_times, default=None)

    def _emit(self, event: str, alarm: AlarmRecord, should_notify: bool) -> None:
        row = asdict(alarm)
        self._writer.set_alarm(row)
        self._publish(event, row, should_notify)
        level = logging.WARNING if event == "raised" else logging.INFO
        log.log(level, "%s: alarm %s %s: %s", alarm.sensor, alarm.id, event, alarm.message)
