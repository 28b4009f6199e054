"""Separating a coast-down or run-up from a fault that makes the machine quieter."""

import math
from dataclasses import dataclass, field

from machinear.alarms.records import Observation

MAX_COAST_DOWN_S = 30.0  # A reduced level that lasts longer is an operating state.
_LEVEL_DROP_DB = 1.5  # Exceeds the variation of the level with load.
_REFERENCE_TIME_CONSTANT_S = 30.0
_MIN_RUN_S = 6.0  # A shorter interval between two stops is all run-up and coast-down.


@dataclass(slots=True)
class CoastDownFilter:
    """Delays anomalous rows whose level is reduced, and discards those that lead to a stop or follow one.

    Attributes:
        pending: The delayed rows.
        reference_db: Moving average of the gain of normal rows.
        reduced_s: How long the level has been below `reference_db`.
        is_starting: Whether the level has been reduced since the last stop.
    """

    pending: list[Observation] = field(default_factory=list)
    reference_db: float = 0.0
    reduced_s: float = 0.0
    is_starting: bool = False

    def record_stop(self) -> list[Observation]:
        """Return the delayed rows if they span a whole run between two stops, and discard them otherwise."""
        released = self.pending if self.is_starting and self.reduced_s >= _MIN_RUN_S else []
        self.pending = []
        self.reduced_s = 0.0
        self.is_starting = True
        return released

    def filter_row(self, observation: Observation, is_anomalous: bool) -> list[Observation]:
        """Take a row of a running machine, and return the anomalous rows that count from now on."""
        gain_db = observation.gain_db
        is_reduced = gain_db is not None and gain_db < self.reference_db - _LEVEL_DROP_DB
        self.reduced_s = self.reduced_s + observation.duration_s if is_reduced else 0.0
        if self.is_starting and not is_reduced:
            self.pending = []
        if is_anomalous:
            self.pending.append(observation)
        elif gain_db is not None:
            smoothing = -math.expm1(-observation.duration_s / _REFERENCE_TIME_CONSTANT_S)
            self.reference_db += smoothing * (gain_db - self.reference_db)
        if is_reduced and self.reduced_s < MAX_COAST_DOWN_S:
            return []
        released = self.pending
        self.pending = []
        self.is_starting = False
        return released
