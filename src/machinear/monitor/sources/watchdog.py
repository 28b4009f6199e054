"""Detection of a failed source: its alarm, and the gaps in its stored audio."""

import logging
import threading
import time
from typing import TYPE_CHECKING, NamedTuple

from machinear.monitor.config import SensorConfig
from machinear.monitor.store import MONITOR_DOWN_REASON
from machinear.monitor.store.writer import StoreWriter

if TYPE_CHECKING:
    from machinear.monitor.alarms.registry import AlarmRegistry

_logger = logging.getLogger(__name__)

SENSOR_RULE = "sensor"
_LIVE_TIMEOUT_S = 5.0  # Outlasts a reconnection.
_DIRECTORY_TIMEOUT_S = 3600.0  # Recorders commonly deliver at least hourly.
_STARTUP_S = 10.0  # Allowed for the first connection.
_STALL_S = 3.0  # More than scheduling delays explain.
_MAX_RECOVERY_S = 600.0  # Unbroken audio for this long also resets the count of recurrences.
_FREE_RECURRENCES = 2  # Alarms after which the recovery time starts to double.


class _Gap(NamedTuple):
    start: float
    reason: str


class Watchdog:
    """Gets audio and failures from the sensor's thread, and is polled from another in case that one hangs.

    Every interruption is stored as a gap. The alarm is raised once `timeout_s` passes without `recovery_s` of unbroken
    audio, so one quick reconnection raises none, and repeated ones do. Each recurrence doubles the recovery time.

    Attributes:
        problem: Why no usable audio arrives, or an empty string.
        last_audio_time: The Unix time at which usable audio last arrived.
        segment_duration_s: The interval at which the source delivers audio, which extends the timeout.
    """

    def __init__(self, sensor: SensorConfig, writer: StoreWriter, alarms: AlarmRegistry) -> None:
        self._sensor = sensor
        self._writer = writer
        self._alarms = alarms
        self._is_directory = sensor.kind == "folder"
        self.timeout_s = sensor.timeout or (_DIRECTORY_TIMEOUT_S if self._is_directory else _LIVE_TIMEOUT_S)
        self.recovery_s = 0.0
        self.segment_duration_s = 0.0
        self.last_audio_time: float | None = None
        self.problem = ""
        self._lock = threading.RLock()
        self._gap: _Gap | None = None
        self._unbroken_s = 0.0
        self._silent_s = 0.0
        self._recurrence_count = 0
        self._audio_end_time = time.time()
        self._last_call_time: float | None = None
        # These two are readings of the monotonic clock.
        self._last_arrival = time.monotonic() + _STARTUP_S
        self._failing_since: float | None = None
        if not sensor.is_replay:
            self._resume_gap()

    def record_audio(
        self,
        start: float,
        duration_s: float,
        is_silent: bool,
        is_machine_off: bool = False,
        is_historical: bool = False,
    ) -> None:
        """Record audio that starts at the Unix time `start`.

        Silence is a failure unless `is_machine_off`. Audio that `is_historical` can raise the alarm, but not clear it.
        """
        with self._lock:
            self._detect_suspension()
            self._last_arrival = time.monotonic()
            end = start + duration_s
            if is_silent and not is_machine_off:
                # The time of a historical file may be years off, and the gap would then last for years.
                self._record_silence(time.time() if is_historical else end, duration_s)
                return
            self._silent_s = 0.0
            if is_historical:
                return
            self._store_gap(end=start)
            self._gap = None
            if self.problem:
                _logger.info("%s: audio has resumed", self._sensor.name)
            self.problem = ""
            self._unbroken_s += duration_s
            self._audio_end_time = end
            self.last_audio_time = time.time()
            if self._unbroken_s >= _MAX_RECOVERY_S:
                self._recurrence_count = 0
            doublings = min(max(0, self._recurrence_count - _FREE_RECURRENCES), 10)
            if self._unbroken_s >= min(self.recovery_s * 2**doublings, _MAX_RECOVERY_S):
                self._failing_since = None
                self._alarms.clear_rule(self._sensor.name, SENSOR_RULE, end)

    def record_failure(self, reason: str) -> None:
        """Record that the source failed. For recordings this raises the alarm at once."""
        with self._lock:
            self._detect_suspension()
            self._unbroken_s = 0.0
            self._failing_since = self._failing_since or min(self._last_arrival, time.monotonic())
            self._open_gap(self._audio_end_time, reason)
            if not self._sensor.is_live or self._has_timed_out():
                self._raise_alarm(self._audio_end_time if self._sensor.is_replay else time.time())

    def check_timeout(self, is_machine_off: bool = False) -> None:
        """Detect that nothing arrives. Call several times a second. No recordings are due while `is_machine_off`."""
        if self._sensor.is_replay:
            return
        with self._lock:
            self._detect_suspension()
            self._last_call_time = time.time()
            if is_machine_off and self._is_directory:
                self._last_arrival = time.monotonic()
            idle_s = time.monotonic() - self._last_arrival
            if not self.problem and idle_s > self.timeout_s + self.segment_duration_s + _STALL_S:
                self.record_failure("no new recording has arrived" if self._is_directory else "no sound arrives")
            if self._sensor.is_live and self.problem and self._has_timed_out():
                self._raise_alarm(time.time())

    def close_gap(self) -> None:
        """Close the gap in which a replay ends."""
        if self._gap:
            self._store_gap(end=self._gap.start + self._silent_s)

    def _record_silence(self, end: float, duration_s: float) -> None:
        self._unbroken_s = 0.0
        self._silent_s += duration_s
        if self._silent_s >= (_LIVE_TIMEOUT_S if self._is_directory else self.timeout_s):
            self._open_gap(end - self._silent_s, "the input is silent: check the microphone, its cable and mute")
            self._raise_alarm(end)

    def _detect_suspension(self) -> None:
        """Attribute a pause in the calls to the monitor, which was stopped or suspended, and restart the timeouts."""
        if self._last_call_time is None:
            return
        now = time.time()  # The monotonic clock stands still while the computer is suspended.
        if now - self._last_call_time > _STALL_S:
            self._last_arrival = time.monotonic()
            if self._failing_since:
                self._failing_since = self._last_arrival
            if not self._gap:
                self._record_downtime(self._last_call_time)
        self._last_call_time = now

    def _record_downtime(self, start: float) -> None:
        """Store a gap that lasts until audio resumes, or until now for a directory, whose files are read later."""
        if self._sensor.is_live:
            self._gap = _Gap(start, MONITOR_DOWN_REASON)
            self._store_gap(end=None)
        else:
            self._writer.set_gap(self._sensor.name, start, time.time(), MONITOR_DOWN_REASON)

    def _resume_gap(self) -> None:
        name = self._sensor.name
        statuses = self._writer.query("SELECT heard, heartbeat FROM sensors WHERE name = ?", name)
        open_gaps = self._writer.query('SELECT * FROM gaps WHERE sensor = ? AND "end" IS NULL AND NOT replay', name)
        self.last_audio_time = statuses[0]["heard"] if statuses else None
        if open_gaps:
            self._gap = _Gap(open_gaps[-1]["start"], open_gaps[-1]["reason"])
        elif statuses:
            last_audio_time = self.last_audio_time if self._sensor.is_live else None
            self._record_downtime(last_audio_time or statuses[0]["heartbeat"])

    def _has_timed_out(self) -> bool:
        return self._failing_since is not None and time.monotonic() - self._failing_since >= self.timeout_s

    def _open_gap(self, start: float, reason: str) -> None:
        reason = reason.encode(errors="replace").decode()  # A file's name may hold surrogates.
        if reason != self.problem:
            _logger.warning("%s: %s", self._sensor.name, reason)
        self.problem = reason
        if not self._gap:
            self._gap = _Gap(start, reason)
            self._store_gap(end=None)

    def _store_gap(self, end: float | None) -> None:
        if self._gap:
            start, reason = self._gap
            end = None if end is None else max(start, end)
            self._writer.set_gap(self._sensor.name, start, end, reason, self._sensor.is_replay)

    def _raise_alarm(self, now: float) -> None:
        start = min(now, self._gap.start) if self._gap else now
        sensor = self._sensor
        if self._alarms.raise_if_inactive(
            sensor.name, SENSOR_RULE, "sensor", self.problem, start, now, replay=sensor.is_replay
        ):
            self._recurrence_count += 1
