"""The wear of each kind of move or cycle step, tracked as `machinear trend` does."""

import logging
import threading
import time
from collections.abc import Callable

import numpy as np

from machinear.analysis.wear.background import ROOM_CHANGED, MachineTracker, deserialize_tracker, serialize_tracker
from machinear.analysis.wear.baseline import ALARM, LEARNING, OK, WATCH, Measurement, WearResult, measure_sound
from machinear.analysis.wear.tracking import WearTracker
from machinear.core import UNKNOWN, Audio, Row
from machinear.io.clips import GapFinder
from machinear.monitor.alarms.clips import PRE_ROLL_S, BaselineMoves, ClipRecorder
from machinear.monitor.alarms.evidence import convert_band_levels
from machinear.monitor.config import SensorConfig
from machinear.monitor.ring_buffer import RingBuffer
from machinear.monitor.shared import MonitorServices, PersistentState
from machinear.monitor.store import WEAR_MODEL

log = logging.getLogger(__name__)

MAX_MOVE_S = 60.0  # Of a longer move, only the end is still buffered when its row arrives.
_SAVE_INTERVAL_S = 30.0
_MAX_TYPICAL_DISTANCE = 1.5  # RMS distance from the baseline, in units of its scatter.
_MIN_SCATTER_DB = 0.01


class WearMonitor:
    """Compares each move with its baseline, and passes the resulting rows to ``publish(key, row)``.

    A label has one series for each state of the machine.

    Attributes:
        learning_labels: The labels whose baseline is incomplete.
    """

    def __init__(
        self,
        sensor: SensorConfig,
        services: MonitorServices,
        state: PersistentState,
        clips: ClipRecorder,
        publish: Callable[[str, Row], None],
    ) -> None:
        self.learning_labels: frozenset[str] = frozenset()
        self._sensor = sensor
        self._writer = services.writer
        self._registry = services.alarms
        self._state = state
        self._clips = clips
        self._publish = publish
        self._baseline_moves = BaselineMoves(clips, state)
        stored = state.get(WEAR_MODEL)
        self._rate_hz = stored["rate_hz"] if stored else 0
        self._tracker = deserialize_tracker(stored["machine"]) if stored else self._create_tracker()
        self._last_end_s = 0.0
        self._save_time = time.monotonic()
        self._lock = threading.RLock()  # Marks are applied from another thread.

    def start_session(self, ring: RingBuffer) -> None:
        self._ring = ring
        if ring.session.is_historical:
            return
        with self._lock:
            if self._rate_hz not in (0, ring.session.rate_hz):
                self._reset_baselines()
                log.warning("%s: the sample rate has changed, so wear starts from a new baseline", self._sensor.name)
            self._rate_hz = ring.session.rate_hz
        self._last_end_s = 0.0

    def save(self) -> None:
        with self._lock:
            self._save_time = time.monotonic()
            self._state.save(WEAR_MODEL, {"rate_hz": self._rate_hz, "machine": serialize_tracker(self._tracker)})

    def process_move(self, move: Row) -> None:
        """Measure a move whose audio is in the ring buffer, publish its row, and raise or clear alarms."""
        session = self._ring.session
        if session.is_historical or session.rate_hz != self._rate_hz or move.get("running") is False:
            return
        with self._lock:
            measurement = self._measure_move(move)
            if measurement is None:
                return
            series = self._select_series(move["label"], move.get("state"))
            if series is None:
                self._publish_result(move, WearResult(None, UNKNOWN, "its state is not known"), measurement)
                return
            result = self._update_series(series, move, measurement)
            self._publish_result(move, result, measurement)
            self._update_alarms(series, move, result)
            if time.monotonic() - self._save_time > _SAVE_INTERVAL_S:
                self.save()

    def apply_marks(self) -> None:
        """Clear each wear alarm that is marked false, and learn new baselines for the moves that it concerns."""
        with self._lock:
            for label in (None, *{series.partition(", state ")[0] for series in self._tracker.series}):
                for alarm in self._registry.get_active(self._sensor.name, _get_rule_name(label)):
                    if alarm.verdict is not None and not alarm.verdict:
                        self._reset_baselines(label)
                        self.save()
                        self._registry.clear_alarm(alarm.id, time.time())

    def _create_tracker(self) -> MachineTracker:
        return MachineTracker(WearTracker(self._sensor.wear_baseline))

    def _reset_baselines(self, label: str | None = None) -> None:
        """Discard the baselines of `label`, or those of all moves and the background."""
        if label is None:
            self._tracker = self._create_tracker()
            self._baseline_moves.clear()
            return
        for series in self._list_series(label):
            del self._tracker.series[series]
            self._baseline_moves.delete_move(series)

    def _measure_move(self, move: Row) -> Measurement | None:
        """Measure the background before a move, and return the move's measurement if it has a class and a signal."""
        ring = self._ring
        gap = GapFinder().find_gap(max(self._last_end_s, ring.start_s), move["start"])
        self._last_end_s = move["end"]
        samples = ring.read_range(move["start"], move["end"])
        if move["label"] == UNKNOWN or not len(samples):
            return None
        if gap:
            background = measure_sound([ring.read_range(*gap)], self._rate_hz)
            self._tracker.process_background(background, ring.session.to_timestamp(move["start"]))
        measurement = measure_sound([samples], self._rate_hz)
        return None if measurement.dead else measurement

    def _list_series(self, label: str) -> list[str]:
        return [series for series in self._tracker.series if series == label or series.startswith(f"{label}, state ")]

    def _select_series(self, label: str, state: str | None) -> str | None:
        """Return a move's series, or None if that is ambiguous. A baseline learned without states stays in use."""
        names = self._list_series(label)
        if label in names and (self._tracker.series[label].is_ready or (len(names) == 1 and not state)):
            return label
        if state:
            return f"{label}, state {state.casefold()}"
        candidates = [name for name in names if name != label] or [label]
        return candidates[0] if len(candidates) == 1 else None

    def _update_series(self, series: str, move: Row, measurement: Measurement) -> WearResult:
        # A robot's axes move while its spindle is stationary, so a speed of 0 says nothing about a move.
        rpm = move.get("rpm") or None
        start_time = self._ring.session.to_timestamp(move["start"])
        results = self._tracker.process_row(
            series, measurement, start_time, self._sensor.wear_baseline, is_timed=True, rpm=rpm
        )
        if not results:
            return WearResult(None, LEARNING, "learning its baseline")
        result = results[-1]
        if series not in self._baseline_moves and result.status == OK and (result.score or 0) < 1:
            tracker = self._tracker.series[series]
            shift_db = tracker.compute_shift(measurement.vector, rpm)[0]
            deviations = (shift_db / np.maximum(tracker.fitted_baseline.scatter, _MIN_SCATTER_DB))[:-1]
            if np.sqrt(np.mean(deviations**2)) < _MAX_TYPICAL_DISTANCE:
                self._baseline_moves.save_move(series, self._read_move(move))
        return result

    def _read_move(self, move: Row) -> Audio:
        end_s = min(move["end"], move["start"] + PRE_ROLL_S)
        return Audio(self._ring.read_range(move["start"], end_s).copy(), self._rate_hz)

    def _publish_result(self, move: Row, result: WearResult, measurement: Measurement) -> None:
        label = move["label"]
        row: Row = {key: move[key] for key in ("start", "end", "label", "rpm", "state") if key in move}
        row |= {"score": result.score, "status": result.status, "change": result.change}
        self._publish(_get_rule_name(label), row | {"level_db": round(measurement.level_db, 2)})
        if result.status == LEARNING:
            self.learning_labels |= {label}
        else:
            self.learning_labels -= {label}

    def _update_alarms(self, series: str, move: Row, result: WearResult) -> None:
        label = move["label"]
        now = self._ring.session.to_timestamp(move["end"])
        is_worn = any(self._tracker.series[name].since is not None for name in self._list_series(label))
        if result.status == ALARM:
            self._raise_alarm(label, f"{label}: {result.change}", result.since or now, series, move, result)
        elif result.status in (OK, WATCH) and not is_worn:
            self._registry.clear_rule(self._sensor.name, _get_rule_name(label), now)
        if self._tracker.room_since is None:
            self._registry.clear_rule(self._sensor.name, WEAR_MODEL, now)
        elif self._tracker.series[series].is_ready:
            self._raise_alarm(None, ROOM_CHANGED, self._tracker.room_since, series, move, result)

    def _raise_alarm(
        self, label: str | None, message: str, began: float, series: str, move: Row, result: WearResult
    ) -> None:
        session = self._ring.session
        raised = session.to_timestamp(move["end"])
        alarm = self._registry.raise_if_inactive(
            self._sensor.name,
            _get_rule_name(label),
            WEAR_MODEL,
            message,
            min(began, raised),
            raised,
            score=result.score,
            replay=self._sensor.is_replay,
        )
        if alarm is None:
            return
        tracker = self._tracker.series[series]
        before_db = tracker.fitted_baseline.centre[:-1]
        self._writer.set_spectra(
            alarm.id, convert_band_levels(self._rate_hz, before_db, before_db + tracker.recent[:-1])
        )
        if label and series in self._baseline_moves:
            before = self._baseline_moves.load_move(series).samples
            after = self._read_move(move).samples
            self._clips.store_clip(alarm.id, session.to_timestamp(move["start"]), before, after, is_spliced=True)
        else:
            self._clips.record_clip(alarm.id, move["start"], move["end"])
        self.save()


def _get_rule_name(label: str | None) -> str:
    """Return the rule of a move's alarms or, for None, that of a change of microphone or room."""
    return WEAR_MODEL if label is None else f"{WEAR_MODEL}:{label}"
