"""Running the alarm rules over stored or held-out rows, to estimate false alarms and delays."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from machinear.alarms.records import FAULT, Alarm, Policy
from machinear.alarms.rules import AlarmRules
from machinear.core import Row

WEEK_S = 7 * 86_400
CONFIDENCE = 0.95
_TIMEOUT_S = 600.0  # A fault that raises no alarm within this time counts as missed.
_TIMEOUT_ON_DELAYS = 20  # The same for long rows, in multiples of the on delay.
_MAX_TRIAL_COUNT = 20
_MIN_ROW_S = 1e-3  # Rows without a duration must not stall a trial.


@dataclass(frozen=True, slots=True)
class FalseAlarms:
    """The number of alarms that `duration_s` seconds of healthy audio raised."""

    count: int
    duration_s: float

    @property
    def per_week(self) -> float:
        return self.count * WEEK_S / self.duration_s

    @property
    def upper_bound_per_week(self) -> float:
        """The upper end of the one-sided Poisson interval at `CONFIDENCE`."""
        from scipy.special import gammaincinv

        return float(gammaincinv(self.count + 1, CONFIDENCE)) * WEEK_S / self.duration_s

    def __str__(self) -> str:
        hours = self.duration_s / 3600
        duration = f"{hours:.1f} h" if hours >= 2 else f"{60 * hours:.1f} min"
        bound = f"at most {_format_rate(self.upper_bound_per_week)} a week ({CONFIDENCE:.0%} confidence"
        if self.count:
            noun = "false alarm" if self.count == 1 else "false alarms"
            return f"{self.count} {noun} in {duration}: {_format_rate(self.per_week)} a week, and {bound})"
        caveat = "; only more audio can lower that bound" if self.upper_bound_per_week > 1 else ""
        return f"no false alarm in {duration}: {bound}{caveat})"


def replay_rows(rows: Iterable[Row], policy: Policy) -> list[Alarm]:
    """Return the alarms of every kind that `rows` raise when joined end to end. Times are seconds of audio."""
    return list(_iter_alarms(rows, policy))


def count_false_alarms(healthy: Sequence[Row], policy: Policy) -> FalseAlarms:
    """Count the fault alarms that `healthy` rows, in chronological order, raise."""
    count = sum(alarm.kind == FAULT for alarm in _iter_alarms(healthy, policy))
    return FalseAlarms(count, sum(map(_get_duration_s, healthy)))


def measure_alarm_delays(
    faulty: Sequence[Row], policy: Policy, healthy: Sequence[Row] = (), burst_s: float = 4.0, period_s: float = 20.0
) -> list[float | None]:
    """Return the seconds to the first fault alarm in up to 20 trials, or None where ten minutes raise none.

    Args:
        faulty: Rows of the fault, repeated as needed. Each trial starts at a different one.
        policy: The alarm settings.
        healthy: If given, the fault is intermittent and these rows fill the pauses.
        burst_s: Duration of each burst of an intermittent fault.
        period_s: Time from one burst to the next.
    """

    def iter_trial_rows(first_index: int) -> Iterator[Row]:
        faulty_rows = islice(cycle(faulty), first_index, None)
        healthy_rows = islice(cycle(healthy), first_index, None)
        elapsed_s = 0.0
        while elapsed_s < max(_TIMEOUT_S, _TIMEOUT_ON_DELAYS * policy.on_s):
            is_pause = healthy and round(elapsed_s, 6) % period_s >= burst_s
            row = next(healthy_rows if is_pause else faulty_rows)
            yield row
            elapsed_s += max(_get_duration_s(row), _MIN_ROW_S)

    def measure_delay(first_index: int) -> float | None:
        alarms = _iter_alarms(iter_trial_rows(first_index), policy)
        return next((alarm.raised for alarm in alarms if alarm.kind == FAULT), None)

    step = max(1, math.ceil(len(faulty) / _MAX_TRIAL_COUNT))
    return [measure_delay(index) for index in range(0, len(faulty), step)]


def _iter_alarms(rows: Iterable[Row], policy: Policy) -> Iterator[Alarm]:
    rules = AlarmRules(policy)
    elapsed_s = 0.0
    for row in rows:
        yield from (alarm for alarm in rules.process_row(row, elapsed_s) if alarm.cleared is None)
        elapsed_s += _get_duration_s(row)


def _get_duration_s(row: Row) -> float:
    return float(row["end"] - row["start"])


def _format_rate(rate: float) -> str:
    """Return `rate` with two significant digits."""
    return f"{float(f'{rate:.2g}'):,g}"
