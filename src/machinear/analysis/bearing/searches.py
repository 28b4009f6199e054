"""Analysing one piece: at a constant speed, at a tachometer's speed, or with tacholess order tracking."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from machinear.analysis.bearing.lines import TOLERANCE, EnvelopeSearch, Rejection
from machinear.analysis.bearing.pieces import SHORT_PIECE_REVOLUTIONS, ClipSpan
from machinear.analysis.bearing.result import CANNOT_TELL, NO_FAULT, BearingResult, evaluate_search
from machinear.analysis.bearing.snapshots import SnapshotSearch
from machinear.core import Array
from machinear.dsp.order_tracking import TrackedSignal, resample_by_angle, track_orders_tacholess
from machinear.dsp.spectra import find_fast_length

_MAX_CONSTANT_VARIATION = 0.001  # A speed that varies by a smaller fraction needs no order tracking.
_STATED_SPEED_SCORE_RATIO = 1.3  # The stated speed overrides a detected one if its fault scores this much higher.


def analyze_piece(parts: list[tuple[ClipSpan, Array]], orders: Mapping[str, float], *, thorough: bool) -> BearingResult:
    """Return the result for one span, or for a pool of snapshots.

    Args:
        parts: Each span with its samples.
        orders: The defect orders by fault name.
        thorough: Whether to try tacholess order tracking, and further searches if the first names no fault.
    """
    analyzers = [_SpanAnalyzer(span, samples, orders, thorough) for span, samples in parts]
    if len(analyzers) == 1:
        return analyzers[0].analyze()
    first = parts[0][0]
    last = parts[-1][0]
    search = SnapshotSearch([(analyzer.signal.samples, analyzer.rpm) for analyzer in analyzers], first.rate_hz, orders)
    end_s = (last if last.clip.source == first.clip.source else first).end_s
    return evaluate_search(search, first.clip.path, 60 * search.shaft_rate * search.bin_hz, first.clip.start_s, end_s)


class _SpanAnalyzer:
    """Runs the searches of one span.

    Attributes:
        signal: The samples, order-tracked if the stated speed changes.
        rpm: The mean stated speed.
    """

    def __init__(self, span: ClipSpan, samples: Array, orders: Mapping[str, float], thorough: bool) -> None:
        self._span = span
        self._orders = orders
        self._thorough = thorough
        rpm = np.nan_to_num(span.rpm, nan=float(np.nanmean(span.rpm))).clip(1)
        self.rpm = float(rpm.mean())
        if np.ptp(rpm) < _MAX_CONSTANT_VARIATION * self.rpm:
            self.signal = TrackedSignal(samples, 1, 1)
        else:
            self.signal = TrackedSignal(resample_by_angle(samples, rpm), rpm.min() / self.rpm, rpm.max() / self.rpm)

    def analyze(self) -> BearingResult:
        samples, min_speed, max_speed = self.signal
        use_tacholess = self._thorough and not self._span.is_measured
        tracked = track_orders_tacholess(samples, 60 * self._span.rate_hz / self.rpm) if use_tacholess else None
        if tracked is None:
            return self._analyze_at_constant_speed(self.signal)
        combined = TrackedSignal(tracked.samples, tracked.min_speed * min_speed, tracked.max_speed * max_speed)
        if tracked.max_speed - tracked.min_speed < TOLERANCE:
            result = self._analyze_at_constant_speed(self.signal)
            return _select_first_fault(result, map(self._analyze_at_constant_speed, [combined]))
        speed_range = (tracked.min_speed, tracked.max_speed)
        search = self._make_search(tracked.samples, allow_other_speed=True, speed_range=speed_range)
        result = self._evaluate_search(search, combined)
        if search.is_shaft_detected:
            result = _select_first_fault(result, self._iter_further_results(search, combined))
        else:
            reason = (
                f"{CANNOT_TELL}: the speed changes by {tracked.max_speed / tracked.min_speed - 1:.0%}, and the shaft's "
                "harmonics are too weak to identify. Give the speed with --tacho or --context, or record at a "
                "constant speed."
            )
            result = replace(result.reject_fault(Rejection.UNKNOWN_SPEED, reason), rpm_range=None)
        if result.fault != NO_FAULT:
            return result
        # The changing speed may be another machine's. A fault's lines are then sharp without tracking.
        untracked = self._make_search(samples)
        if not untracked.is_stated_speed_confirmed:
            return result
        return _select_first_fault(result, [self._evaluate_search(untracked, self.signal)])

    def _analyze_at_constant_speed(self, signal: TrackedSignal) -> BearingResult:
        search = self._make_search(signal.samples, allow_other_speed=not self._span.is_measured)
        result = _select_first_fault(self._evaluate_search(search, signal), self._iter_further_results(search, signal))
        if not search.is_other_speed:
            return result
        # The detected shaft may be another machine's, so the stated speed is also tried.
        stated_search = self._make_search(signal.samples, other_shaft_hz=search.shaft_rate * search.bin_hz)
        stated = self._evaluate_search(stated_search, signal)
        is_better = stated.fault != NO_FAULT and stated.score > _STATED_SPEED_SCORE_RATIO * result.score
        return stated if is_better else result

    def _iter_further_results(self, search: EnvelopeSearch, signal: TrackedSignal) -> Iterator[BearingResult]:
        """Yield the results for short parts of the signal, then for the whole signal without whitening."""
        if not self._thorough:
            return
        rpm = 60 * search.shaft_rate * search.bin_hz
        # Uneven slip smears the lines of a long piece more than those of its parts.
        size = find_fast_length(round(SHORT_PIECE_REVOLUTIONS * self._span.rate_hz * 60 / rpm))
        if len(signal.samples) >= 2 * size:
            for start in range(0, len(signal.samples) - size + 1, size):
                yield self._evaluate_search(self._make_search(signal.samples[start : start + size], rpm), signal, start)
        # Whitening also removes impacts that repeat without any slip.
        yield self._evaluate_search(self._make_search(signal.samples, rpm, whiten=False), signal)

    def _make_search(
        self,
        samples: Array,
        rpm: float | None = None,
        *,
        whiten: bool = True,
        allow_other_speed: bool = False,
        speed_range: tuple[float, float] | None = None,
        other_shaft_hz: float | None = None,
    ) -> EnvelopeSearch:
        shaft_hz = (rpm or self.rpm) / 60
        search = EnvelopeSearch(
            samples, self._span.rate_hz, shaft_hz, self._orders, whiten=whiten, allow_other_speed=allow_other_speed
        )
        search.estimate_shaft_rate(
            is_measured=self._span.is_measured, speed_range=speed_range, other_shaft_hz=other_shaft_hz
        )
        return search

    def _evaluate_search(self, search: EnvelopeSearch, signal: TrackedSignal, offset: int = 0) -> BearingResult:
        """Return the result of a search that starts `offset` samples into `signal`, with a sentence on the speed."""
        start_s = self._span.clip.start_s + offset / self._span.rate_hz
        result = evaluate_search(search, self._span.clip.path, self.rpm, start_s, start_s + 1 / search.bin_hz)
        rpm = 60 * search.shaft_rate * search.bin_hz
        if signal.max_speed - signal.min_speed > TOLERANCE / 2:
            rpm_range = [round(rpm * signal.min_speed), round(rpm * signal.max_speed)]
            remark = f"The speed was tracked between {rpm_range[0]} and {rpm_range[1]} rpm; rates are for its mean."
            result = replace(result, rpm_range=rpm_range)
        elif abs(rpm / self.rpm - 1) > 1.1 * TOLERANCE:
            remark = f"The shaft runs at {rpm:.0f} rpm, not at the stated {self.rpm:.0f}; rates are for that speed."
        elif not search.is_shaft_detected:
            remark = f"The signal does not confirm the speed, so this assumes {rpm:.0f} rpm to within {TOLERANCE:.0%}."
        else:
            return result
        return replace(result, reason=f"{result.reason} {remark}")


def _select_first_fault(result: BearingResult, alternatives: Iterable[BearingResult]) -> BearingResult:
    """Return the first result that names a fault, or else `result` with the strong lines of all."""
    if result.fault != NO_FAULT:
        return result
    for alternative in alternatives:
        if alternative.fault != NO_FAULT:
            return alternative
        result = replace(result, strong_lines_hz=np.union1d(result.strong_lines_hz, alternative.strong_lines_hz))
    return result
