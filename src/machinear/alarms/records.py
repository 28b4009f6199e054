"""The settings, inputs and outputs of the alarm rules."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple, Self

from machinear.core import Cause, Row

FAULT = "fault"
STOPPED = "stopped"
SENSOR = "sensor"

DEFAULT_ON_DELAY_S = 8.0  # Longer than most bangs, horns and coughs.
MIN_ON_DELAY_ROWS = 3  # With long rows, no single row may raise an alarm.
DEFAULT_OFF_DELAY_S = 30.0
DEFAULT_HYSTERESIS = 0.1

_SPECTRAL_CAUSES = (Cause.TONE, Cause.BAND, Cause.SPECTRUM)
_TEMPORAL_CAUSES = (Cause.KNOCKS, Cause.ROUGHNESS)
_TONE_TOLERANCE_OCTAVES = 0.1  # Covers a change of speed of 7%.
_TONE_IN_BAND_TOLERANCE_OCTAVES = 0.35  # Half the width of a typical reported band.
_BAND_TOLERANCE_OCTAVES = 0.6  # The edges of a reported band vary from row to row.
_IMPACT_TOLERANCE_OCTAVES = 2.1  # Impacts are broadband, so their strongest octave varies widely.


def is_same_change(cause: str, change_hz: float | None, other_cause: str, other_hz: float | None) -> bool:
    """Return whether two (cause, frequency) pairs can describe the same physical change."""
    causes = {cause, other_cause}
    is_temporal = causes.issubset(_TEMPORAL_CAUSES)
    if not (change_hz and other_hz):
        return is_temporal or cause == other_cause
    octaves = abs(math.log2(change_hz / other_hz))
    if is_temporal:
        return octaves < _IMPACT_TOLERANCE_OCTAVES
    if cause != other_cause and not causes.issubset(_SPECTRAL_CAUSES):
        return False
    if Cause.TONE not in causes:
        return octaves < _BAND_TOLERANCE_OCTAVES
    return octaves < (_TONE_TOLERANCE_OCTAVES if cause == other_cause else _TONE_IN_BAND_TOLERANCE_OCTAVES)


@dataclass(frozen=True, slots=True)
class Policy:
    """How one model's rows become alarms. The store holds these field names.

    Attributes:
        on_s: Duration of a clear, continuous fault that raises an alarm.
        off_s: Duration without the fault that clears it.
        threshold: Rows that score more are anomalous. If None, rows with one of `bad_labels` are.
        hysteresis: An alarm stays active until the score is this fraction below `threshold`.
        bad_labels: The labels that are faults.
        states: Whether this model raises `STOPPED` and `SENSOR` alarms.
        probabilities: Whether a score is the probability of the row's label.
        calibrated: Whether healthy rows score about half of `threshold`, so that rows below it carry evidence.
    """

    on_s: float = DEFAULT_ON_DELAY_S
    off_s: float = DEFAULT_OFF_DELAY_S
    threshold: float | None = 1.0
    hysteresis: float = DEFAULT_HYSTERESIS
    bad_labels: tuple[str, ...] = ()
    states: bool = True
    probabilities: bool = False
    calibrated: bool = True

    @classmethod
    def for_rows(cls, row_s: float, **settings: Any) -> Self:
        """Return the default policy for rows of `row_s` seconds, overridden by the `settings` that are not None."""
        overrides = {name: value for name, value in settings.items() if value is not None}
        return replace(cls(on_s=max(DEFAULT_ON_DELAY_S, MIN_ON_DELAY_ROWS * row_s)), **overrides)


class Observation(NamedTuple):
    """The columns of one row that the alarm rules read. It is stored by position, so new fields go last.

    Attributes:
        time: Start of the row, in seconds.
        is_running: True if the machine is scheduled to run, False if it is scheduled to be off, None if not known.
    """

    time: float
    duration_s: float
    score: float | None = None
    cause: str = ""
    change_hz: float | None = None
    change: str = ""
    label: str | None = None
    gain_db: float | None = None
    is_running: bool | None = None

    @classmethod
    def from_row(cls, row: Row, time: float) -> Self:
        """Convert a table row that starts at `time`."""
        return cls(
            time=time,
            duration_s=row["end"] - row["start"],
            score=row.get("score"),
            cause=row.get("cause") or "",
            change_hz=row.get("change_hz"),
            change=row.get("change") or "",
            label=row["label"],
            gain_db=row.get("gain_db"),
            is_running=row.get("running"),
        )

    @property
    def end_time(self) -> float:
        return self.time + self.duration_s

    def matches(self, other: Observation) -> bool:
        """Return whether both rows can describe the same change."""
        return is_same_change(self.cause, self.change_hz, other.cause, other.change_hz)


class Condition(StrEnum):
    """A state that is not a fault of the machine but needs attention. The store holds these values."""

    STOPPED = "stopped"
    DEGRADED_SIGNAL = "deafened"
    SENSOR_DRIFT = "drifted"
    OUT_OF_RANGE = "blind"
    INTERFERENCE = "interference"


@dataclass(slots=True, eq=False)
class Alarm:
    """One alarm of kind `FAULT`, `STOPPED` or `SENSOR`. Times are in seconds.

    Attributes:
        observations: The rows that raised it, by which later rows are attributed to it.
        hold_s: The value of `quiet_s` at which it clears.
        is_shift: Whether the test of the mean score raised it.
        quiet_s: Time without its change, less `recurrence_weight` times the time with it.
        recent_score: Moving average of the scores of its rows.
        condition: None for a fault.
        id: Assigned by the caller that stores it.
    """

    kind: str
    began: float
    raised: float
    observations: list[Observation]
    hold_s: float
    is_intermittent: bool = False
    is_shift: bool = False
    recurrence_weight: float = 1.0
    quiet_s: float = 0.0
    recent_score: float = 0.0
    cleared: float | None = None
    condition: Condition | None = None
    id: str = ""

    @property
    def representative(self) -> Observation:
        """The highest-scoring row of its most frequent named change."""

        def rank(observation: Observation) -> tuple[bool, int, float]:
            match_count = sum(map(observation.matches, self.observations))
            return bool(observation.cause), match_count, observation.score or 0

        return max(self.observations, key=rank)

    def matches(self, observation: Observation) -> bool:
        """Return whether `observation` describes one of the changes that raised this alarm."""
        return any(map(observation.matches, self.observations))
