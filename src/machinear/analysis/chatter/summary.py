"""Aggregating the rows of a `ChatterStream` into one verdict and a timeline."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from machinear.analysis.chatter import tones
from machinear.analysis.chatter.spindle import RPM_TOLERANCE
from machinear.analysis.chatter.stream import ChatterStream
from machinear.analysis.chatter.tones import CHATTER, OTHER_SPEED, STABLE, UNSURE
from machinear.core import Array, Row

_SAME_SPEED_TOLERANCE = 0.005  # Spectra at speeds that differ by a larger fraction are not averaged.
_MIN_STREAK_WINDOWS = 8  # A state that lasts this long is not due to chance.
_AMBIGUOUS_TONE_STATES = (tones.UNMODULATED_TONE, tones.TRANSIENT_TONE, tones.ON_ORDER)


@dataclass(slots=True)
class _SpectrumSum:
    rpm: float
    power: Array
    count: int = 0


class CutSummary:
    """Aggregates a stream's rows by state, which is the label or, for an unsure row, the reason.

    Attributes:
        timeline: One row for each span with a constant label.
        chatter_hz_counts: The number of rows with each chatter frequency.
    """

    def __init__(self, stream: ChatterStream) -> None:
        self.timeline: list[Row] = []
        self.chatter_hz_counts: Counter[float] = Counter()
        self._stream = stream
        self._state_counts: Counter[str] = Counter()
        self._rpm_counts: defaultdict[str, Counter[float]] = defaultdict(Counter)
        self._streak_state = ""
        self._streak_length = 0
        self._max_streak_lengths: Counter[str] = Counter()
        self._latest_sums: dict[str, _SpectrumSum] = {}
        self._longest_sums: dict[str, _SpectrumSum] = {}

    def add_rows(self, rows: Iterable[Row]) -> None:
        """Add rows as the stream yields them, so that its `spectrum` corresponds to each."""
        for row in rows:
            state = row["reason"] or row["label"]
            self._state_counts[state] += 1
            self._extend_streak(UNSURE if state in _AMBIGUOUS_TONE_STATES else state)
            self._add_spectrum(state)
            if row["rpm"]:
                self._rpm_counts[state][round(row["rpm"])] += 1
            if row["chatter_hz"]:
                self.chatter_hz_counts[row["chatter_hz"]] += 1
            self._extend_timeline({key: row[key] for key in ("start", "end", "label", "score", "chatter_hz")})

    def select_state(self) -> str:
        """Return the state that represents the whole recording, in most of which the tool may not be cutting."""
        counts = self._state_counts
        ambiguous = max(_AMBIGUOUS_TONE_STATES, key=counts.__getitem__)
        # A changing speed is reported as another speed until the tracker has acquired it.
        is_other_speed = counts[OTHER_SPEED] > max(counts[CHATTER], counts[STABLE] / 2, counts[ambiguous])
        if is_other_speed and not self.compute_rpm_range():
            return OTHER_SPEED
        if counts[CHATTER]:
            return CHATTER
        ends_ambiguous = self._streak_state == UNSURE and self._streak_length > 2
        has_ambiguous_streak = self._max_streak_lengths[UNSURE] >= _MIN_STREAK_WINDOWS
        if ends_ambiguous or has_ambiguous_streak or counts[ambiguous] > counts[STABLE] / 2:
            return ambiguous
        if counts[tones.NO_SPEED] > counts[STABLE] / 2:
            return tones.NO_SPEED
        # Among thousands of windows of other sound, a few fit any speed by chance.
        has_stable_streak = self._max_streak_lengths[STABLE] >= min(_MIN_STREAK_WINDOWS, counts.total() / 4)
        if has_stable_streak or 2 * counts[STABLE] > counts.total():
            return STABLE
        return max(tones.NO_CUT, tones.DEAD_INPUT, tones.TOO_SHORT, ambiguous, OTHER_SPEED, key=counts.__getitem__)

    def get_spectrum(self, state: str) -> tuple[Array, float]:
        """Return the mean spectrum of the longest run of windows in `state` at one speed, and that speed in rpm."""
        spectrum_sum = self._longest_sums[state]
        return spectrum_sum.power / spectrum_sum.count, spectrum_sum.rpm

    def compute_median_rpm(self, state: str) -> float | None:
        """Return the median estimated speed of the windows in `state`, or None unless over a quarter have one."""
        has_speed = 4 * self._rpm_counts[state].total() > self._state_counts[state]
        return (
            compute_quantile(self._rpm_counts[state]) if has_speed and state in (CHATTER, STABLE, OTHER_SPEED) else None
        )

    def compute_rpm_range(self) -> list[int] | None:
        """Return the lowest and highest speed of the cut, or None if they differ by less than `RPM_TOLERANCE`."""
        states = [state for state in (STABLE, CHATTER) if self.compute_median_rpm(state)]
        rpm_counts = sum((self._rpm_counts[state] for state in states), Counter[float]())
        low = compute_quantile(rpm_counts, 0.02)
        high = compute_quantile(rpm_counts, 0.98)
        return [round(low), round(high)] if low and high and high > low * (1 + RPM_TOLERANCE) else None

    def _extend_streak(self, state: str) -> None:
        self._streak_length = self._streak_length + 1 if state == self._streak_state else 1
        self._streak_state = state
        self._max_streak_lengths[state] = max(self._max_streak_lengths[state], self._streak_length)

    def _add_spectrum(self, state: str) -> None:
        rpm = 60 * self._stream.spindle_hz
        if state not in self._latest_sums or abs(rpm / self._latest_sums[state].rpm - 1) > _SAME_SPEED_TOLERANCE:
            self._latest_sums[state] = _SpectrumSum(rpm, np.zeros(len(self._stream.spectrum)))
        latest = self._latest_sums[state]
        latest.power += self._stream.spectrum
        latest.count += 1
        if latest.count >= self._longest_sums.get(state, latest).count:
            self._longest_sums[state] = latest

    def _extend_timeline(self, row: Row) -> None:
        timeline = self.timeline
        if row["label"] == CHATTER and timeline and timeline[-1]["label"] != CHATTER:
            # The windows that confirmed the tone are part of the chatter.
            row["start"] = self._stream.onset_s
            while timeline and timeline[-1]["start"] > row["start"] - 1e-3:
                timeline.pop()
            if timeline:
                timeline[-1]["end"] = row["start"]
        if not timeline or timeline[-1]["label"] != row["label"]:
            timeline.append(row)
        elif row["score"] > timeline[-1]["score"]:
            timeline[-1] = row | {"start": timeline[-1]["start"]}
        else:
            timeline[-1]["end"] = row["end"]


def compute_quantile(counts: Counter[float], quantile: float = 0.5) -> float | None:
    """Return a quantile of the values that `counts` holds, or None if it is empty."""
    if not counts:
        return None
    return float(np.quantile(list(counts), quantile, weights=list(counts.values()), method="inverted_cdf"))
