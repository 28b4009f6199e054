"""Tracking every series of one microphone together, so that a change of the room is not taken for wear."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from machinear.analysis.wear.baseline import OK, WATCH, Baseline, Measurement, WearResult, compute_median, remove_gain
from machinear.analysis.wear.evidence import Cusum
from machinear.analysis.wear.gain import MIN_STEP_DB
from machinear.analysis.wear.tracking import WearTracker, create_evidence
from machinear.core import Array
from machinear.runtime.serialization import deserialize, serialize

ROOM_CHANGED = "the microphone or the room has probably changed"

_BACKGROUND_CHANGE_DB = 2.0  # The mean shift of its bands at which the background has changed.
_MIN_CONTRAST_DB = 2.0  # How far a move must stand above the background in some band.
_SHARED_FRACTION = 1 / 3  # Of the background's shift, that every series must show for the room to have changed.


@dataclass(eq=False)
class MachineTracker:
    """A `WearTracker` for each series, and one for the background between moves.

    Attributes:
        last_steady_time: When the background was last as in its baseline.
        room_since: When the background and every series changed together, while that lasts.
    """

    stored_names: ClassVar = {"last_steady_time": "calm_at"}
    background: WearTracker
    series: dict[str, WearTracker] = field(default_factory=dict)
    last_steady_time: float | None = None
    room_since: float | None = None

    def process_background(self, measurement: Measurement, time: float) -> None:
        """Take the sound between two moves."""
        if measurement.dead:
            return
        background = self.background
        if background.is_ready:
            background.assess_row(measurement, time, detects_gain=False)
        else:
            background.add_baseline_row(measurement, time)
        has_changed = background.is_ready and _compute_mean_shift_db(background.recent) > _BACKGROUND_CHANGE_DB
        if self.room_since is None and not has_changed:
            self.last_steady_time = background.times[-3:][0]

    def process_row(
        self,
        name: str,
        measurement: Measurement,
        time: float,
        baseline_rows: int,
        is_timed: bool = False,
        rpm: float | None = None,
    ) -> list[WearResult]:
        """Take a series' next row, and return its result. A baseline gives its results when its last row comes.

        Args:
            name: The series.
            measurement: The row's sound.
            time: When it starts, in seconds.
            baseline_rows: The length of the baseline, if the series is new.
            is_timed: Whether the row's duration is that of a move.
            rpm: The machine's speed, if it is known.
        """
        if name not in self.series:
            self.series[name] = WearTracker(baseline_rows)
        tracker = self.series[name]
        if not tracker.is_ready:
            return tracker.add_baseline_row(measurement, time, rpm, is_timed)
        background_db = self._estimate_background_db(tracker)
        detects_gain = background_db is None and not self._is_gain_unchanged(tracker)
        result = tracker.assess_row(measurement, time, rpm, background_db, is_timed, detects_gain)
        self.room_since = (self.last_steady_time or time) if self._has_room_changed() else None
        if self.room_since is not None and result.status in (OK, WATCH):
            result = replace(result, status=WATCH, change=ROOM_CHANGED, since=self.room_since)
        return [result]

    def _is_gain_unchanged(self, tracker: WearTracker) -> bool:
        """Return whether another series, measured among this one's last rows, is still at its baseline's level."""
        for other in self.series.values():
            if other is tracker or not other.is_ready or other.gain_db is not None:
                continue
            shift = compute_median(np.array(other.rows[-2:])) - other.fitted_baseline.centre
            if other.times[-2] > tracker.times[-3] and abs(compute_median(shift)) < MIN_STEP_DB / 2:
                return True
        return False

    def _is_move(self, tracker: WearTracker) -> bool:
        """Tell a move from an excerpt of steady running, whose gaps are the machine itself and so no control."""
        if not (tracker.is_ready and self.background.is_ready):
            return False
        pair = tracker, self.background
        contrast_db = (tracker.fitted_baseline.centre - self.background.fitted_baseline.centre)[:-1]
        error_db = np.hypot(*(item.fitted_baseline.scatter[:-1] / np.sqrt(item.baseline_rows) for item in pair))
        # A background whose level drifts hides the level of a quiet move, but not its shape.
        shape_db = remove_gain(contrast_db)
        shape_error_db = np.hypot(*(item.fitted_baseline.shape_scatter / np.sqrt(item.baseline_rows) for item in pair))
        is_significant = (contrast_db > 6 * error_db) | (shape_db > np.maximum(_MIN_CONTRAST_DB, 4 * shape_error_db))
        return bool(np.any(is_significant & (np.maximum(contrast_db, shape_db) > _MIN_CONTRAST_DB)))

    def _estimate_background_db(self, tracker: WearTracker) -> Array | None:
        """Return the rise of each band that is not due to the move of `tracker`, or None if that is unknown."""
        if not self._is_move(tracker):
            return None
        background_db = self.background.recent[:-1]
        others_db = [other.recent[:-1] for other in self.series.values() if other is not tracker and other.is_ready]
        if others_db and _compute_mean_shift_db(self.background.recent) > _BACKGROUND_CHANGE_DB:
            return np.maximum(background_db, np.min(others_db, axis=0))
        return background_db

    def _has_room_changed(self) -> bool:
        trackers = [tracker for tracker in self.series.values() if tracker.is_ready]
        if not self.background.is_ready or _compute_mean_shift_db(self.background.slow) < _BACKGROUND_CHANGE_DB:
            return False
        shift_db = self.background.slow[:-1]
        is_shared = all(tracker.slow[:-1] @ shift_db > _SHARED_FRACTION * (shift_db @ shift_db) for tracker in trackers)
        return is_shared and any(map(self._is_move, trackers))


def _compute_mean_shift_db(shift: Array) -> float:
    return float(np.abs(shift[:-1]).mean())


def serialize_tracker(tracker: MachineTracker) -> dict[str, Any]:
    """Return `tracker` as JSON data."""
    return serialize(tracker)


def deserialize_tracker(state: dict[str, Any]) -> MachineTracker:
    """Return the tracker that `serialize_tracker` stored, in this version or an earlier one."""
    if "part" in state:
        state = _migrate_version_0_2(state)
    elif "centre" in state["background"]:
        series = {name: _migrate_version_0_1(item) for name, item in state["series"].items()}
        return MachineTracker(_migrate_version_0_1(state["background"]), series, state["calm_at"], state["room_since"])
    return deserialize(state, MachineTracker)


def _migrate_version_0_2(value: Any) -> Any:
    """Unwrap each object, which that version stored as ``{"part": kind, "values": content}``."""
    if isinstance(value, list):
        return [_migrate_version_0_2(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value["part"] == "array":
        return serialize(np.array(value["values"]))
    return {key: _migrate_version_0_2(item) for key, item in value["values"].items()}


def _migrate_version_0_1(state: dict[str, Any]) -> WearTracker:
    """Keep the spectra and the evidence. How much the healthy rows knock was not stored, and is learned again."""
    tracker = WearTracker(state["baseline_rows"], state["rate_hz"], list(map(np.array, state["rows"])), state["times"])
    tracker.evidence = create_evidence() | {name: Cusum(*fields) for name, fields in state["evidence"].items()}
    if state["centre"] is None:
        tracker.rpms = [None] * len(tracker.rows)
        return tracker
    centre, scatter, shape_scatter = (np.array(state[name]) for name in ("centre", "scatter", "shape_scatter"))
    jitter_db = max(0.0, float(np.median(scatter[:-1] ** 2 - shape_scatter**2))) ** 0.5
    tracker.baseline = Baseline(centre, np.zeros(len(shape_scatter)), scatter, shape_scatter, jitter_db)
    tracker.recent = np.array(state["recent"])
    tracker.slow = np.array(state["slow"])
    tracker.since = tracker.evidence["broad"].since if tracker.evidence["broad"].is_triggered else None
    tracker.broad_limit_db = state["broad_limit_db"]
    tracker.level_limit_db = max(tracker.level_limit_db, tracker.broad_limit_db)
    tracker.evidence["level"].max_increment = tracker.evidence["broad"].max_increment
    return tracker
