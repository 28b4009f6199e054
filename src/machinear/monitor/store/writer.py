"""The monitor's write access to the store. Changes are buffered in memory, so a slow or full disk blocks no sensor."""

import itertools
import json
import math
import os
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from machinear.core import Array, InputError, Row
from machinear.monitor.store import Store, schema
from machinear.monitor.store.database import acquire_lock, migrate_database
from machinear.monitor.store.evidence import Evidence
from machinear.monitor.store.pruning import prune_database
from machinear.monitor.store.reader import SPECTROGRAM_DB_PER_STEP

# Buffer limits, which bound the monitor's memory while the disk fails.
_MAX_PENDING_ROWS = 20_000
_MAX_PENDING_CHANGES = 50_000
_MAX_PENDING_CLIPS = 32
_BACKPRESSURE_ROW_COUNT = _MAX_PENDING_ROWS // 10  # File sources wait here, which leaves the rest to live sensors.
_WAL_BYTES = 2 << 20  # The write-ahead log's size limit, a tenth of the smallest quota.
_RESERVE_BYTES = 256 << 10  # Freed at the start, since SQLite needs disk space even to read.
_QUOTA_FRACTION = 0.9  # The rest of the quota absorbs the growth between two commits.
_SPECTROGRAM_SLOT_COUNT = 120  # Blocks in each sensor's ring buffer: over a minute.
_GROUP_TIMEOUT_S = 2.0  # A flush waits this long for open groups, so that a stuck sensor cannot block it.
_FILE_SCAN_INTERVAL = 200  # Flushes between measurements of the models and examples: about a minute.
_EXPIRY_INTERVAL = 10_000  # Flushes between deletions of expired aggregates: under an hour.

_FIXED_COLUMNS = ("path", "start", "end", "label", "score", "threshold", "time", "sensor", "model")
_CONTEXT_COLUMNS = ("rpm", "state", "running")
_STATUS_COLUMNS = ("name", "source", "state", "detail", "heartbeat", "heard", "level_db", "rate_hz")
_ALARM_COLUMNS = (
    "id", "sensor", "rule", "kind", "message", "began", "raised", "cleared", "score", "replay", "announced", "cause",
    "change_hz",
)  # fmt: skip
_INSERT_ROW_SQL = """
    INSERT INTO rows
    (path, start, "end", label, score, threshold, time, sensor, model, rpm, state, running, more, replay)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
"""
_ADD_AUDIO_DURATION_SQL = """
    INSERT INTO hours (hour, sensor, label, replay, seconds, model, note, count, shortest_s, longest_s, scores)
    VALUES (?, ?, ?, ?, ?, '', '', 0, 0, 0, 0)
    ON CONFLICT (hour, sensor, model, label, note, replay) DO UPDATE SET seconds = seconds + excluded.seconds
"""
_encode_compact_json = json.JSONEncoder(separators=(",", ":")).encode

type _Parameters = tuple[Any, ...]
type _Changes = dict[tuple[Any, ...], tuple[str, _Parameters]]


class StoreWriter:
    """Creates a store or takes exclusive write access to it. Any thread may make changes; one calls `flush`.

    Attributes:
        store: Read access to what has been flushed.
        has_live_sensors: If False, only data from replays is deleted to keep the quota.
        write_error: Why the last `flush` failed, or "". Rows are then lost, and all other changes are retried.
    """

    def __init__(self, directory: Path, quota_bytes: int = 1 << 31, has_live_sensors: bool = True) -> None:
        self.directory = directory
        self.quota_bytes = quota_bytes
        self.has_live_sensors = has_live_sensors
        self.write_error = ""
        directory.mkdir(parents=True, exist_ok=True)
        lock = acquire_lock(directory)
        if not lock:
            raise InputError(f"Another monitor is using {directory}. Stop it, or give this one its own store.")
        with ExitStack() as stack:
            stack.callback(lock.close)
            self._connection = stack.enter_context(closing(self._open_database()))
            self.store = Store(directory)
            self._resources = stack.pop_all()
        self._condition = threading.Condition()
        self._rows: list[_Parameters] = []
        self._audio_durations_s: defaultdict[_Parameters, float] = defaultdict(float)
        self._changes: _Changes = {}  # Keyed by their subject, so that a later change replaces a pending one.
        self._earliest_times: dict[tuple[str, bool], float] = {}
        self._spectrogram_counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self._flush_count = 0
        self._open_group_count = 0
        self._is_flush_waiting = False
        self._file_bytes = 0

    def add_row(self, row: Row, replay: bool = False) -> None:
        """Add a model's row that also has `sensor`, `model` and a Unix `time`."""
        extra_columns = {
            key: None if value != value else value  # JSON has no NaN.
            for key, value in row.items()
            if key not in _FIXED_COLUMNS and (key not in _CONTEXT_COLUMNS or value is None)
        }
        path = row.get("path") and _replace_surrogates(row["path"])
        values = map(row.get, (*_FIXED_COLUMNS[1:], *_CONTEXT_COLUMNS))
        parameters = (path, *values, _encode_compact_json(extra_columns), replay)
        with self._condition:
            self._update_installation_time(row["sensor"], replay, row["time"])
            if len(self._rows) < _MAX_PENDING_ROWS:
                self._rows.append(parameters)
            else:
                self.write_error = "the disk is too slow"

    def add_audio_duration(
        self, sensor: str, start_time: float, duration_s: float, is_off: bool, replay: bool = False
    ) -> None:
        """Add usable audio, or with `is_off` time in which the machine was not running, to the hourly totals."""
        key = (int(start_time // schema.HOUR_S), sensor, "off" if is_off else "heard", replay)
        with self._condition:
            self._update_installation_time(sensor, replay, start_time)
            self._audio_durations_s[key] += duration_s

    def delete_rows(self, sensor: str, model: str, path: str, since: float) -> None:
        """Delete a file's live rows from the time `since` on, before they are computed again."""
        sql = "DELETE FROM rows WHERE sensor = ? AND model = ? AND time >= ? AND path = ? AND NOT replay"
        self._buffer_change(("rows", sensor, model, path), sql, sensor, model, since, _replace_surrogates(path))

    def add_spectrogram(self, sensor: str, start_time: float, step_s: float, top_hz: float, levels_db: Array) -> None:
        """Add up to a few seconds of the live spectrogram. `levels_db` has shape ``(column_count, band_count)``."""
        slot = next(self._spectrogram_counters[sensor]) % _SPECTROGRAM_SLOT_COUNT
        levels = np.clip(np.rint(levels_db / -SPECTROGRAM_DB_PER_STEP), 0, 255).astype(np.uint8).tobytes()
        sql = "REPLACE INTO spectrogram VALUES (?, ?, ?, ?, ?, ?, ?)"
        parameters = (sensor, slot, start_time, step_s, top_hz, levels_db.shape[1], levels)
        self._buffer_change(("spectrogram", sensor, slot), sql, *parameters)

    def set_sensor_status(self, status: Row) -> None:
        """Set what `Store.list_sensors` returns for one sensor."""
        name = status["name"]
        extra_fields = {key: value for key, value in status.items() if key not in (*_STATUS_COLUMNS, "models")}
        self.set_state(name, "status", extra_fields)
        sql = "REPLACE INTO sensors VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
        self._buffer_change(("sensor", name), sql, *map(status.get, _STATUS_COLUMNS), json.dumps(status["models"]))
        if not status["source"].startswith("file:"):
            with self._condition:
                self._update_installation_time(name, False, min(status["heartbeat"], time.time()))

    def set_gap(self, sensor: str, start: float, end: float | None, reason: str, replay: bool = False) -> None:
        """Add or update an interval without analysis. `end` is None while it lasts."""
        sql = "REPLACE INTO gaps VALUES (?, ?, ?, ?, ?)"
        self._buffer_change(("gap", sensor, start), sql, sensor, start, end, reason, replay)

    def set_alarm(self, alarm: Row) -> None:
        """Add or update an alarm, without changing its acknowledgement or mark."""
        sql = f"""
            INSERT INTO alarms ({", ".join(_ALARM_COLUMNS)}) VALUES ({", ".join("?" * len(_ALARM_COLUMNS))})
            ON CONFLICT (id) DO UPDATE SET message = excluded.message, cleared = excluded.cleared,
            announced = excluded.announced
        """
        self._buffer_change(("alarm", alarm["id"]), sql, *map(({"cause": ""} | alarm).get, _ALARM_COLUMNS))

    def set_spectra(self, alarm_id: str, spectra: Row) -> None:
        """Set an alarm's ``{hz, before_db, after_db}``."""
        sql = "UPDATE alarms SET spectra = ? WHERE id = ?"
        self._buffer_change(("spectra", alarm_id), sql, json.dumps(spectra), alarm_id)

    def set_evidence(self, alarm_id: str, detector_digest: str, evidence: Evidence) -> None:
        """Set the features that a false mark of an alarm would learn, unless one has learned them already."""
        sql = """
            INSERT INTO evidence SELECT id, ?, ?, ?, 0 FROM alarms WHERE id = ? ON CONFLICT (alarm) DO UPDATE SET
            features = excluded.features, contexts = excluded.contexts WHERE NOT taught
        """
        self._buffer_change(("evidence", alarm_id), sql, detector_digest, *evidence.serialize(), alarm_id)

    def set_clip(
        self, alarm_id: str, start: float, flac: bytes, change_s: float | None = None, joined: bool = False
    ) -> None:
        """Set an alarm's audio. The change starts at `change_s`; `joined` means that the rest is from earlier."""
        with self._condition:
            pending_count = sum(key[0] == "clip" for key in self._changes)
        if pending_count < _MAX_PENDING_CLIPS or not self.write_error:
            sql = "REPLACE INTO clips SELECT id, ?, ?, ?, ? FROM alarms WHERE id = ?"
            self._buffer_change(("clip", alarm_id), sql, start, flac, change_s, joined, alarm_id)

    def set_state(self, sensor: str, key: str, value: Any) -> None:
        """Persist a JSON value for the next run. None deletes it."""
        subject = ("state", sensor, key)
        if value is None:
            self._buffer_change(subject, "DELETE FROM state WHERE sensor = ? AND key = ?", sensor, key)
        else:
            self._buffer_change(subject, "REPLACE INTO state VALUES (?, ?, ?)", sensor, key, json.dumps(value))

    def enqueue_message(self, message_id: str, output: str, urgent: bool, message: Row) -> None:
        """Add a message to the outbox. One that is not `urgent` is dropped if the buffer is full."""
        if urgent or len(self._changes) < _MAX_PENDING_CHANGES:
            sql = "REPLACE INTO outbox VALUES (?, ?, ?, ?)"
            self._buffer_change(("outbox", message_id), sql, message_id, output, urgent, json.dumps(message))

    def delete_message(self, message_id: str) -> None:
        """Remove a delivered message from the outbox."""
        self._buffer_change(("outbox", message_id), "DELETE FROM outbox WHERE id = ?", message_id)

    def reset_sensor(self, sensor: str, replay: bool) -> None:
        """Delete a sensor's spectrogram and, before a replay, an earlier replay's data but for marks and shelves."""
        statements = ["DELETE FROM spectrogram WHERE sensor = ?"]
        if replay:
            condition = "WHERE sensor = ? AND replay"
            tables = ("rows", "gaps", "hours", "peaks", "installations")
            statements += [f"DELETE FROM {table} {condition}" for table in tables]
            statements += [
                f"DELETE FROM alarms {condition} AND verdict IS NULL "
                "AND NOT EXISTS (SELECT 1 FROM shelves WHERE alarm = id)",
                f"UPDATE alarms SET superseded = 1, cleared = coalesce(cleared, raised) {condition}",
            ]
        for sql in statements:
            self._buffer_change(("reset", sql, sensor), sql, sensor)

    def delete_unconfigured(self, sensors: Collection[str], outputs: Collection[str]) -> None:
        """Delete the status of every sensor, and the messages for every output, other than those named."""
        for table, column, names in (("sensors", "name", sensors), ("outbox", "output", outputs)):
            sql = f"DELETE FROM {table} WHERE {column} NOT IN (SELECT value FROM json_each(?))"
            self._buffer_change(("unconfigured", table), sql, json.dumps(list(names)))

    def query(self, sql: str, *parameters: Any) -> list[Row]:
        """Read flushed data. Unlike `Store.query`, this raises SQLite's errors unchanged."""
        with closing(schema.connect_database(self.directory)) as connection:
            return [dict(record) for record in connection.execute(sql, parameters)]

    @contextmanager
    def group_changes(self) -> Iterator[None]:
        """Commit the block's changes in one transaction, so that a kill cannot separate rows from a file's progress."""
        with self._condition:
            self._condition.wait_for(lambda: not self._is_flush_waiting)
            self._open_group_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._open_group_count -= 1
                self._condition.notify_all()

    def wait_for_capacity(self) -> None:
        """Block a source that can wait, such as a file, until none of its rows would be dropped."""
        with self._condition:
            self._condition.wait_for(lambda: len(self._rows) < _BACKPRESSURE_ROW_COUNT)

    def wait_until_flushed(self, timeout_s: float) -> bool:
        """Wait for a `flush` of all changes so far, and return whether one ended within `timeout_s`."""
        with self._condition:
            target_count = self._flush_count + 2  # A flush in progress may have missed the latest changes.
            return self._condition.wait_for(lambda: self._flush_count >= target_count, timeout_s)

    def flush(self) -> None:
        """Commit all buffered changes in one transaction. A failure sets `write_error`."""
        with self._condition:
            self._is_flush_waiting = True
            self._condition.wait_for(lambda: not self._open_group_count, _GROUP_TIMEOUT_S)
            self._is_flush_waiting = False
            rows = self._rows
            changes = self._changes
            audio_durations = [(*key, duration_s) for key, duration_s in self._audio_durations_s.items()]
            self._rows = []
            self._changes = {}
            self._audio_durations_s.clear()
            self._condition.notify_all()
        try:
            self._commit_changes(rows, audio_durations, changes)
            self.write_error = ""
        except (sqlite3.Error, OSError) as error:
            self.write_error = str(error)
            with self._condition:
                self._changes = changes | self._changes
            with suppress(sqlite3.Error):
                self._connection.rollback()
                self._connection.execute("PRAGMA wal_checkpoint")  # Lets the log's space be reused.
        with self._condition:
            self._flush_count += 1
            self._condition.notify_all()

    def close(self) -> None:
        """Flush, and release the store."""
        self.flush()
        self._resources.close()

    def _open_database(self) -> sqlite3.Connection:
        database_path = self.directory / schema.DATABASE_FILE_NAME
        if not database_path.exists():
            database_path.touch()
        reserve_path = self.directory / schema.RESERVE_FILE_NAME
        reserve_path.unlink(missing_ok=True)
        migrate_database(self.directory, holds_lock=True)
        connection = schema.connect_database(self.directory)
        connection.execute(f"PRAGMA wal_autocheckpoint = {_WAL_BYTES // schema.PAGE_BYTES}")
        connection.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES}")
        connection.execute("SELECT 1 FROM sensors").fetchall()  # Creates the log's files while there is space.
        with suppress(OSError):
            reserve_path.write_bytes(os.urandom(_RESERVE_BYTES))
        return connection

    def _buffer_change(self, subject: tuple[Any, ...], sql: str, *parameters: Any) -> None:
        with self._condition:
            self._changes[subject] = (sql, parameters)

    def _update_installation_time(self, sensor: str, replay: bool, monitored_time: float) -> None:
        """Record `monitored_time` if it is the sensor's earliest. The caller holds `_condition`."""
        if monitored_time < self._earliest_times.get((sensor, replay), math.inf):
            self._earliest_times[sensor, replay] = monitored_time
            sql = "INSERT INTO installations VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET time = min(time, excluded.time)"
            self._buffer_change(("installation", sensor, replay), sql, sensor, replay, monitored_time)

    def _commit_changes(self, rows: list[_Parameters], audio_durations: list[_Parameters], changes: _Changes) -> None:
        if self._flush_count % _FILE_SCAN_INTERVAL == 0:
            paths = (path for name in ("examples", "models") for path in (self.directory / name).rglob("*"))
            self._file_bytes = sum(path.stat().st_size for path in paths if path.is_file())
        # Every commit survives a killed process. One with an alarm also waits for the disk, to survive a power cut.
        has_alarm = any(subject[0] == "alarm" for subject in changes)
        self._connection.execute(f"PRAGMA synchronous = {'FULL' if has_alarm else 'NORMAL'}")
        self._connection.execute("BEGIN IMMEDIATE")
        for sql, parameters in changes.values():
            self._connection.execute(sql, parameters)
        self._connection.executemany(_INSERT_ROW_SQL, rows)
        self._connection.executemany(_ADD_AUDIO_DURATION_SQL, audio_durations)
        prune_database(
            self._connection,
            _QUOTA_FRACTION * (self.quota_bytes - self._file_bytes) - 2 * _WAL_BYTES,
            include_live=self.has_live_sensors,
            include_expired=self._flush_count % _EXPIRY_INTERVAL == 0,
        )
        self._connection.execute("COMMIT")


def _replace_surrogates(path: str) -> str:
    """Make a file name with undecodable bytes storable as UTF-8."""
    return path.encode(errors="replace").decode()
