"""Chatter detection at a spindle's live speed."""

from contextlib import suppress

from machinear.analysis.chatter.stream import UNSURE, ChatterStream
from machinear.core import Array, Context, InputError, Row
from machinear.runtime.model import Stream

_MAX_SPEED_RATIO = 1.5  # The analysis window spans a number of revolutions, so a larger change needs a new one.
_IDLE_ROW_S = 1.0


class LiveChatterStream(Stream):
    """Analyses at `rpm`, or if that is None at the speed in `context`. Without a speed, rows are ``unsure``."""

    def __init__(self, rate_hz: int, *, rpm: float | None, teeth: int) -> None:
        super().__init__(rate_hz)
        self._has_fixed_rpm = rpm is not None
        self._teeth = teeth
        self._rpm = rpm or 0.0
        self._stream = None if rpm is None else ChatterStream(rate_hz, rpm=rpm, teeth=teeth)
        self._sample_count = 0
        self._origin_s = 0.0
        self._last_end_s = 0.0

    def feed(self, samples: Array) -> list[Row]:
        rpm = abs(self.context.rpm or 0)
        is_in_range = self._stream and self._rpm / _MAX_SPEED_RATIO < rpm < self._rpm * _MAX_SPEED_RATIO
        if not (self._has_fixed_rpm or is_in_range):
            self._restart(rpm)
        self._sample_count += len(samples)
        if self._stream:
            self._stream.context = Context(None if self._has_fixed_rpm else rpm, self.context.state)
            return self._offset_rows(self._stream.feed(samples))
        end_s = self._sample_count / self.rate_hz
        if end_s - self._last_end_s < _IDLE_ROW_S:
            return []
        reason = "speed not known" if self.context.rpm is None else "no cut heard"
        row: Row = {"start": self._last_end_s, "end": end_s, "label": UNSURE, "score": 0.0}
        self._last_end_s = end_s
        return [row | {"chatter_hz": None, "rpm": None, "reason": reason}]

    def flush(self) -> list[Row]:
        return self._offset_rows(self._stream.finish()) if self._stream else []

    def _restart(self, rpm: float) -> None:
        self._stream = None
        self._rpm = rpm
        self._origin_s = self._sample_count / self.rate_hz
        if rpm:
            with suppress(InputError):  # The speed is outside the range that can be analysed.
                self._stream = ChatterStream(self.rate_hz, rpm=rpm, teeth=self._teeth)

    def _offset_rows(self, rows: list[Row]) -> list[Row]:
        for row in rows:
            row["start"] += self._origin_s
            row["end"] += self._origin_s
            self._last_end_s = row["end"]
        return rows
